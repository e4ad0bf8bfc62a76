"""The one way to a backend: refused fields, admission, the probe monitor, limits, and the usage record."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from partywall.core.admission import admit
from partywall.core.errors import Fault, Forbidden, Refusal
from partywall.core.jobs import Ending, Event, Generation, Pooling, Usage, total_usage
from partywall.core.relay import BYTES_PER_TOKEN, RelayedChat, RelayedEmbedding, RelayedEvent
from partywall.core.replies import CallArguments, Reasoning, ReplyDelta, ReplyEnd, Text
from partywall.core.scope import Narrowing
from partywall.serving.catalog import HostedChat, HostedEmbedder, ServedGenerator, ServedModel, ServedPooler
from partywall.serving.context import RequestContext
from partywall.tenancy.limits import Permit
from partywall.tenancy.service import Tenancy
from partywall.tenancy.usage import Outcome, UsageRecord

_EVENTS_AT_A_TIME = 64


@dataclass(slots=True)
class Meter:
    """What a request has used so far."""

    started: float = field(default_factory=time.monotonic)
    first_result: float | None = None
    usage: Usage = field(default_factory=Usage)
    generates: bool = False
    is_owed: bool = False  # a provider has billed it, so it is paid for even if the reply is no good
    finished: bool = False  # its last result is out, whatever happens to the connection now


class Gate:
    """A request passes once, however many prompts or inputs it has."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy

    async def generate(
        self, context: RequestContext, model: ServedGenerator, job: Generation, narrowing: Narrowing
    ) -> AsyncGenerator[Event, None]:
        """Holds the backend to its contract too: the events end only once each choice has ended, once."""
        events = model.backend.generate(admit(job, model.backend.capacity))
        context.fields.raise_refusals()
        self._tenancy.watch(job, narrowing, model.name)
        most = sum(prompt.tokens.billed + job.n * prompt.max_tokens for prompt in job.prompts)
        async with self.metered(context, model, most) as meter:
            meter.generates = True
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
                        if isinstance(event, Ending):
                            unfinished.remove(event.choice)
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
        context.fields.raise_refusals()
        self._tenancy.watch(job, narrowing, model.name)
        usage = Usage(sum(tokens.billed for tokens in job.inputs))
        async with self.metered(context, model, usage.prompt_tokens) as meter:
            meter.usage = usage
            return await model.backend.pool(admitted)

    async def relay(
        self, context: RequestContext, model: HostedChat, job: RelayedChat, narrowing: Narrowing
    ) -> AsyncGenerator[RelayedEvent, None]:
        """Reserves by the estimate, and settles by the provider's counts."""
        admitted = admit(job, model.backend.capacity)
        relay = await context.offload(lambda: model.backend.prepare(admitted, context.fields))
        context.fields.raise_refusals()
        self._tenancy.watch(job, narrowing, model.name)
        async with self.metered(context, model, job.size.likely + job.max_tokens) as meter:
            context.marked = relay.marked_parts
            meter.generates = True
            meter.usage, output_bytes = Usage(job.size.likely), 0
            try:
                async with aclosing(relay.events()) as events:
                    async for relayed in events:
                        meter.first_result = meter.first_result or time.monotonic()
                        if isinstance(relayed.event, ReplyEnd):
                            meter.finished = True
                        else:
                            output_bytes += _size_of(relayed.event)
                            meter.usage = _estimated(job, relayed.usage, output_bytes)
                        yield relayed
            finally:
                if relay.counted:
                    meter.usage, meter.is_owed = relay.counted, True
            if not meter.finished:
                raise Fault("The backend did not end its reply.")

    async def embed(
        self, context: RequestContext, model: HostedEmbedder, job: RelayedEmbedding, narrowing: Narrowing
    ) -> tuple[Sequence[NDArray[np.float32]], Usage]:
        admitted = await context.offload(lambda: admit(job, model.backend.capacity))
        context.fields.raise_refusals()
        self._tenancy.watch(job, narrowing, model.name)
        async with self.metered(context, model, job.size.likely) as meter:
            meter.usage = Usage(job.size.likely)
            vectors, meter.usage = await model.backend.embed(admitted)
            return vectors, meter.usage

    @asynccontextmanager
    async def metered(
        self, context: RequestContext, model: ServedModel, most_tokens: int = 0
    ) -> AsyncIterator[Meter]:
        """Holds the block to the tenant's limits and records it. Work with no backend uses this alone."""
        context.fields.raise_refusals()
        directory, limiter = self._tenancy.directory, self._tenancy.limiter
        permit = context.permit = Permit(context.caller.tenant, context.id, most_tokens)
        meter = Meter()
        outcome: Outcome | None = "aborted"  # None: refused
        try:
            await limiter.acquire(permit, directory.tenants)
            directory.confirm(context.caller)
            yield meter
            outcome = "completed"
        except Exception as error:
            if isinstance(error, Refusal) and error.is_free and meter.first_result is None:
                outcome = None
            elif not isinstance(error, Forbidden):  # which is how a backend ends an erased tenant's work
                outcome = "failed"
            if meter.first_result is None and not meter.is_owed:
                meter.usage = Usage()
            raise
        finally:
            limiter.settle(permit, meter.usage.prompt_tokens + meter.usage.output_tokens if outcome else None)
            if outcome:
                self._record(context, model.name, meter, "completed" if meter.finished else outcome)

    def _record(self, context: RequestContext, model: str, meter: Meter, outcome: Outcome) -> None:
        caller, usage, traffic = context.caller, meter.usage, self._tenancy.traffic
        context.record = UsageRecord(
            at_ms=time.time_ns() // 1_000_000,
            request_id=context.id,
            tenant=caller.tenant.name,
            key_id=caller.key.id,
            model=model,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.output_tokens,
            outcome=outcome,
            cache_write_tokens=usage.cache_write_tokens,
        )
        self._tenancy.journal.record(context.record)
        traffic.count(context.record, meter.generates)
        latencies, now = traffic.latencies(model), time.monotonic()
        if meter.first_result is not None:
            latencies.first_token.observe(meter.first_result - meter.started)
            if outcome == "completed" and usage.output_tokens > 1:
                latencies.per_token.observe((now - meter.first_result) / (usage.output_tokens - 1))
        if outcome == "completed":
            latencies.whole.observe(now - meter.started)


def _size_of(delta: ReplyDelta) -> int:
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
