"""The one way to a backend: refused fields, admission, the probe monitor, limits, budget, and the record."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from partywall.core.admission import admit
from partywall.core.errors import Fault
from partywall.core.jobs import Ending, Event, Generation, Job, Pooling, Usage, total_usage
from partywall.core.relay import BYTES_PER_TOKEN, Bill, Relayed, RelayedChat, RelayedEmbedding, RelayedEvent
from partywall.core.replies import CallArguments, Reasoning, ReplyDelta, ReplyEnd, Text
from partywall.core.scope import Narrowing
from partywall.serving.catalog import HostedChat, HostedEmbedder, ServedGenerator, ServedModel, ServedPooler
from partywall.serving.context import Meter, RequestContext
from partywall.serving.metering import metered
from partywall.tenancy.monitor import Patience
from partywall.tenancy.service import Tenancy

_EVENTS_AT_A_TIME = 64


class Gate:
    """A request passes once, however many prompts or inputs it has."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy

    async def generate(
        self, context: RequestContext, model: ServedGenerator, job: Generation, narrowing: Narrowing
    ) -> AsyncGenerator[Event, None]:
        """Holds the backend to its contract too: the events end only once each choice has ended, once."""
        events = model.backend.generate(admit(job, model.backend.capacity))
        async with self._passing(context, model, job, narrowing) as (meter, patience):
            meter.max_tokens = max(prompt.max_tokens for prompt in job.prompts)
            # A prompt counts once the backend has it, or hanging up would warm the cache for free.
            by_choice = {
                index * job.n: Usage(prompt.tokens.billed) for index, prompt in enumerate(job.prompts)
            }
            unfinished, passed = set(range(job.choices)), 0
            try:
                async with aclosing(events):
                    async for event in events:
                        if event.choice not in unfinished:
                            raise Fault("The backend went on with a choice that had ended.")
                        meter.first_result = meter.first_result or time.monotonic()
                        by_choice[event.choice] = event.usage
                        patience.note(event.usage.output_tokens)
                        if isinstance(event, Ending):
                            unfinished.remove(event.choice)
                            meter.finish_reasons.append(event.reason)
                        meter.finished = not unfinished
                        yield event
                        # Unread events never wait, so a backlog would hold the loop, and outlast a hang-up.
                        passed += 1
                        if not passed % _EVENTS_AT_A_TIME:
                            await asyncio.sleep(0)
            finally:
                meter.usage = total_usage(job, by_choice)
            if unfinished:
                raise Fault("The backend did not end each choice.")

    async def pool(
        self, context: RequestContext, model: ServedPooler, job: Pooling, narrowing: Narrowing
    ) -> Sequence[NDArray[np.float32]]:
        admitted = admit(job, model.backend.capacity)
        async with self._passing(context, model, job, narrowing) as (meter, _):
            meter.usage = _size_of(job)
            return await model.backend.pool(admitted)

    async def relay(
        self, context: RequestContext, model: HostedChat, job: RelayedChat, narrowing: Narrowing
    ) -> AsyncGenerator[RelayedEvent, None]:
        """Reserves by the estimate, and settles by the provider's counts."""
        admitted = admit(job, model.backend.capacity)
        relay = await context.offload(lambda: model.backend.prepare(admitted, context.fields))
        async with self._passing(context, model, job, narrowing) as (meter, patience):
            context.marked = relay.marked_parts
            meter.max_tokens = job.max_tokens
            meter.usage, output_bytes = Usage(job.size.likely), 0
            try:
                async with aclosing(relay.events()) as events:
                    async for relayed in events:
                        meter.first_result = meter.first_result or time.monotonic()
                        if isinstance(relayed.event, ReplyEnd):
                            meter.finished = True
                            meter.finish_reasons.append(relayed.event.reason)
                        else:
                            output_bytes += _bytes_in(relayed.event)
                            meter.usage = _estimated(job, relayed.usage, output_bytes)
                            patience.note(meter.usage.output_tokens)
                        yield relayed
            finally:
                meter.settle_by(relay.bill)
            if not meter.finished:
                raise Fault("The backend did not end its reply.")

    async def embed(
        self, context: RequestContext, model: HostedEmbedder, job: RelayedEmbedding, narrowing: Narrowing
    ) -> tuple[Sequence[NDArray[np.float32]], Usage]:
        admitted = await context.offload(lambda: admit(job, model.backend.capacity))
        async with self._passing(context, model, job, narrowing) as (meter, _):
            meter.usage, bill = _size_of(job), Bill()
            try:
                return await model.backend.embed(admitted, bill)
            finally:
                meter.settle_by(bill)

    def metered(self, context: RequestContext, model: ServedModel) -> AbstractAsyncContextManager[Meter]:
        """For work with no backend, which counts as a request and costs nothing."""
        context.fields.raise_refusals()
        return metered(self._tenancy, context, model, likely=Usage(), most=Usage())

    @asynccontextmanager
    async def _passing(
        self, context: RequestContext, model: ServedModel, job: Job | Relayed, narrowing: Narrowing
    ) -> AsyncIterator[tuple[Meter, Patience]]:
        context.fields.raise_refusals()
        likely = most = _size_of(job)
        if isinstance(job, RelayedChat):
            most = replace(likely, prompt_tokens=min(job.size.most, model.limit))
        elif isinstance(job, RelayedEmbedding):
            most = Usage(job.size.most)
        with self._tenancy.watching(job, context.caller.as_sender(narrowing), model.name) as patience:
            async with metered(self._tenancy, context, model, likely=likely, most=most) as meter:
                yield meter, patience


def _size_of(job: Job | Relayed) -> Usage:
    """Its input, and all the output that it asks for."""
    if isinstance(job, Generation):
        return Usage(
            sum(prompt.tokens.billed for prompt in job.prompts),
            output_tokens=job.n * sum(prompt.max_tokens for prompt in job.prompts),
        )
    if isinstance(job, Pooling):
        return Usage(sum(tokens.billed for tokens in job.inputs))
    return Usage(job.size.likely, output_tokens=job.max_tokens if isinstance(job, RelayedChat) else 0)


def _bytes_in(delta: ReplyDelta) -> int:
    return sum(
        len(part.text.encode()) for part in delta.parts if isinstance(part, Text | Reasoning | CallArguments)
    )


def _estimated(job: RelayedChat, counted: Usage, output_bytes: int) -> Usage:
    """What a request is billed if it ends before its provider has counted it."""
    return replace(
        counted,
        prompt_tokens=counted.prompt_tokens or job.size.likely,
        output_tokens=min(ceil(output_bytes / BYTES_PER_TOKEN), job.max_tokens),
    )
