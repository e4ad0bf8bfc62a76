"""The one way from a route to a backend: admission, the probe monitor, limits, and the usage record."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from partywall.api.exchange import Exchange
from partywall.api.served import ServedModel
from partywall.core.admission import admit
from partywall.core.backend import Generator, Pooler
from partywall.core.errors import Fault, Forbidden, Refusal
from partywall.core.jobs import Ending, Event, Generation, Pooling, Usage, total_usage
from partywall.core.scope import Narrowing
from partywall.tenancy.limits import Permit
from partywall.tenancy.service import Tenancy
from partywall.tenancy.usage import Outcome, UsageRecord


@dataclass(slots=True)
class Meter:
    """What a request has used so far."""

    started: float = field(default_factory=time.monotonic)
    first_result: float | None = None
    usage: Usage = field(default_factory=Usage)
    generates: bool = False
    finished: bool = False  # its last result is out, whatever happens to the connection now


class Gate:
    """A request passes once, however many prompts or inputs it has."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy

    async def generate(
        self, exchange: Exchange, model: ServedModel, job: Generation, narrowing: Narrowing
    ) -> AsyncGenerator[Event, None]:
        backend = cast(Generator, model.backend)
        admitted = admit(job, backend.capacity)
        self._tenancy.watch(job, narrowing, model.name)
        most = sum(prompt.tokens.billed + job.n * prompt.max_tokens for prompt in job.prompts)
        async with self.metered(exchange, model, most) as meter:
            meter.generates = True
            # A prompt counts once the backend has it, or hanging up would warm the cache for free.
            by_choice = {
                index * job.n: Usage(prompt.tokens.billed) for index, prompt in enumerate(job.prompts)
            }
            unfinished = job.choices
            try:
                async with aclosing(backend.generate(admitted)) as events:
                    async for event in events:
                        meter.first_result = meter.first_result or time.monotonic()
                        by_choice[event.choice] = event.usage
                        unfinished -= isinstance(event, Ending)
                        meter.finished = not unfinished
                        yield event
            finally:
                meter.usage = total_usage(job, by_choice)
            if unfinished:
                raise Fault("The backend did not end each choice once.")

    async def pool(
        self, exchange: Exchange, model: ServedModel, job: Pooling, narrowing: Narrowing
    ) -> Sequence[NDArray[np.float32]]:
        backend = cast(Pooler, model.backend)
        admitted = admit(job, backend.capacity)
        self._tenancy.watch(job, narrowing, model.name)
        usage = Usage(sum(tokens.billed for tokens in job.inputs))
        async with self.metered(exchange, model, usage.prompt_tokens) as meter:
            meter.usage = usage
            return await backend.pool(admitted)

    @asynccontextmanager
    async def metered(
        self, exchange: Exchange, model: ServedModel, most_tokens: int = 0
    ) -> AsyncIterator[Meter]:
        """Holds the block to the tenant's limits and records it. A route with no backend uses this alone."""
        directory, limiter = self._tenancy.directory, self._tenancy.limiter
        permit, meter = Permit(exchange.caller.tenant, exchange.id, most_tokens), Meter()
        outcome: Outcome | None = "aborted"  # None: refused
        try:
            await limiter.acquire(permit, directory.tenants)
            directory.confirm(exchange.caller)
            exchange.headers |= permit.headers()
            yield meter
            outcome = "completed"
        except Exception as error:
            if isinstance(error, Refusal) and meter.first_result is None:
                outcome = None
            elif not isinstance(error, Forbidden):  # which is how a backend ends an erased tenant's work
                outcome = "failed"
            if meter.first_result is None:
                meter.usage = Usage()
            raise
        finally:
            limiter.settle(permit, meter.usage.prompt_tokens + meter.usage.output_tokens if outcome else None)
            exchange.headers |= permit.headers()
            if outcome:
                self._record(exchange, model.name, meter, "completed" if meter.finished else outcome)

    def _record(self, exchange: Exchange, model: str, meter: Meter, outcome: Outcome) -> None:
        caller, usage, traffic = exchange.caller, meter.usage, self._tenancy.traffic
        exchange.record = UsageRecord(
            time.time_ns() // 1_000_000, exchange.id, caller.tenant.name, caller.key.id, model,
            usage.prompt_tokens, usage.cached_tokens, usage.output_tokens, outcome,
        )  # fmt: skip
        self._tenancy.journal.record(exchange.record)
        traffic.count(exchange.record, meter.generates)
        latencies, now = traffic.latencies(model), time.monotonic()
        if meter.first_result is not None:
            latencies.first_token.observe(meter.first_result - meter.started)
            if outcome == "completed" and usage.output_tokens > 1:
                latencies.per_token.observe((now - meter.first_result) / (usage.output_tokens - 1))
        if outcome == "completed":
            latencies.whole.observe(now - meter.started)
