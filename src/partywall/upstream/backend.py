"""The backend itself: spreads an admitted job over verified replicas, and retries what hasn't started."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from partywall.core.admission import Admitted, Backlog, Capacity
from partywall.core.backend import Load
from partywall.core.errors import Forbidden, SetupError
from partywall.core.fields import all_in_one
from partywall.core.jobs import Ending, Event, Generation, Pooling, Usage
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salter
from partywall.core.scope import PROBE_TENANT, Scope, TenantPolicy
from partywall.core.tokens import Tokens
from partywall.link import Failure, Final
from partywall.upstream.constraints import unaccepted
from partywall.upstream.dialect import unsupported
from partywall.upstream.driver import Driver
from partywall.upstream.replica import Replica, Seat
from partywall.upstream.supervisor import Fleet, Supervisor

MAX_ATTEMPTS = 3
BATCH_TOKENS = 8192
BATCH_INPUTS = 64

T = TypeVar("T")
Subtask = Callable[[Callable[[T], None]], Coroutine[Any, Any, None]]  # is given a way to emit its results

log = logging.getLogger(__name__)


class Upstream:
    """What generation and pooling have in common: the replicas, and the work in progress on them."""

    def __init__(self, name: str, fleet: Fleet, driver: Driver, capacity: Capacity, max_queue: int) -> None:
        self.capacity = capacity
        self.replicas = fleet.replicas
        self._name = name
        self._fleet = fleet
        self._driver = driver
        self._supervisors = {replica: Supervisor(replica, fleet) for replica in fleet.replicas}
        self._backlog = Backlog(max_queue)
        self._outboxes: dict[asyncio.Queue[Any], str] = {}  # of the jobs in progress, with their tenants

    @property
    def ready(self) -> bool:
        return any(replica.serving for replica in self.replicas)

    @property
    def promises(self) -> frozenset[str]:
        serving = [replica.promises for replica in self.replicas if replica.serving]
        confirmed = frozenset.intersection(*serving) if serving else frozenset({"P5"})
        return confirmed - {"P2"} if self._fleet.config.spill_over else confirmed

    @property
    def verified_at(self) -> float | None:
        return min(
            (each.verified_at for each in self.replicas if each.serving and each.verified_at), default=None
        )

    async def start(self) -> None:
        try:
            await asyncio.gather(*(supervisor.start() for supervisor in self._supervisors.values()))
            await self._wait_for_verdicts()
        except BaseException:
            await self.close()
            raise
        windows = [replica.facts.window for replica in self.replicas if replica.serving and replica.facts]
        self._fleet.window = min(self.capacity.max_model_len, *windows)
        self.capacity = replace(self.capacity, max_model_len=self._fleet.window)
        self._driver.tokenizer.window = self._fleet.window

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors.values()))

    async def erase(self, tenant: str) -> None:
        for outbox, owner in self._outboxes.items():
            if owner == tenant:
                outbox.put_nowait(Forbidden("This tenant was erased."))

    async def load(self) -> Load:
        running = sum(replica.running for replica in self.replicas)
        return Load(running=running, waiting=self._fleet.router.waiting)

    def describe_replicas(self) -> list[dict[str, Any]]:
        return [{**replica.describe(), "serving": replica.serving} for replica in self.replicas]

    def drain(self, url: str, draining: bool) -> None:
        for replica in self.replicas:
            if replica.url == url:
                replica.draining = draining
        self._fleet.router.dispatch()

    def retire(self) -> None:
        self._fleet.is_retired = True

    async def _wait_for_verdicts(self) -> None:
        """Until no replica is being verified and one serves. One that is down may still be loading."""
        deadline = asyncio.get_running_loop().time() + self._fleet.config.start_timeout
        while True:
            self._fleet.changed.clear()
            states = {replica.state for replica in self.replicas}
            if "verifying" in states:
                # One that is wedged would keep the others from serving for as long as read_timeout.
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline if self.ready else None):
                        await self._fleet.changed.wait()
                    continue
            if self.ready:
                return
            if "down" in states:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await self._fleet.changed.wait()
                    continue
            reasons = "; ".join(f"{replica.url} {replica.reason}" for replica in self.replicas)
            raise SetupError(f"no replica of {self._name} can serve: {reasons}")

    async def _run(self, scope: Scope, works: Sequence[Subtask[T]]) -> AsyncGenerator[T, None]:
        """Runs the works side by side, so a slow reader holds no seat. The first failure ends them all."""
        outbox: asyncio.Queue[T | Exception | None] = asyncio.Queue()  # bounded by the job's size

        with self._backlog.hold(scope.tenant.name, len(works)):
            self._outboxes[outbox] = scope.tenant.name
            tasks = [asyncio.create_task(_report(work, outbox.put_nowait)) for work in works]
            try:
                for _ in tasks:
                    while (item := await outbox.get()) is not None:
                        if isinstance(item, Exception):
                            raise item
                        yield item
            finally:
                del self._outboxes[outbox]
                for task in tasks:
                    task.cancel()

    async def _attempt(self, scope: Scope, tokens: int, work: Callable[[Seat], Awaitable[T]]) -> T:
        router = self._fleet.router
        failed: list[Replica] = []
        while True:
            seat = await router.acquire(scope, tokens, failed)
            try:
                return await work(seat)
            except Failure as failure:
                log.warning("%s %s", seat.replica.url, failure.reason)
                self._supervisors[seat.replica].report(failure)
                failed.append(seat.replica)
                elsewhere = any(replica.serving and replica not in failed for replica in self.replicas)
                if isinstance(failure, Final) or len(failed) == MAX_ATTEMPTS or not elsewhere:
                    raise
            finally:
                router.release(seat)


class UpstreamGenerator(Upstream):
    def __init__(self, name: str, fleet: Fleet, driver: Driver, capacity: Capacity, max_queue: int) -> None:
        super().__init__(name, fleet, driver, capacity, max_queue)
        self._tenants: Sequence[TenantPolicy] = ()
        self._renew_salter()

    def generate(self, admitted: Admitted[Generation]) -> AsyncGenerator[Event, None]:
        job, accepted = admitted.job, self._fleet.config.accept_shared_grammar_cache
        refusals = list(unaccepted(job.constraint, accepted)) if job.constraint else []
        refusals += self._driver.dialect.refusals(job)
        if refusals:
            raise all_in_one(refusals)
        begun = [asyncio.Event() for _ in job.prompts]
        works = [partial(self._choose, job, index, begun[index // job.n]) for index in range(job.choices)]
        return self._run(job.scope, works)

    async def set_tenants(self, tenants: Sequence[TenantPolicy]) -> None:
        self._tenants = tenants
        self._renew_salter()

    async def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        """A replica that doesn't come to share them costs P6 and raises an alert, but serves on."""
        self._fleet.prefixes = tuple(prefixes)
        self._renew_salter()
        await asyncio.gather(*(supervisor.confirm_prefixes() for supervisor in self._supervisors.values()))

    def shared_tokens(self, prefix: SharedPrefix) -> int:
        if "P6" not in self.promises:
            return 0
        pages = [replica.plugin.page_size for replica in self.replicas if replica.plugin]
        return min(len(prefix.ids) // page * page for page in pages)

    def _renew_salter(self) -> None:
        self._driver.salter = Salter([*self._tenants, PROBE_TENANT], self._fleet.prefixes or ())

    async def _choose(
        self, job: Generation, index: int, begun: asyncio.Event, emit: Callable[[Event], None]
    ) -> None:
        """`begun` is set once a choice of this prompt has a result."""
        prompt = job.prompts[index // job.n]
        if not prompt.max_tokens and not job.prompt_logprobs:
            return emit(Ending(index, Usage(len(prompt.tokens)), "length"))
        if index % job.n and "P2" in self.promises:
            # The first choice's hit is the one that is billed, so it must not find a sibling's pages.
            await begun.wait()

        def pass_on(event: Event) -> None:
            begun.set()
            emit(event)

        generate = partial(self._driver.generate, job=job, index=index, emit=pass_on)
        choice = await self._attempt(job.scope, len(prompt.tokens) + prompt.max_tokens, generate)
        return pass_on(choice.ending())


Results = tuple[int, list[NDArray[np.float32]]]  # a batch's number, and its results


class UpstreamPooler(Upstream):
    async def pool(self, admitted: Admitted[Pooling]) -> Sequence[NDArray[np.float32]]:
        job = admitted.job
        if job.task not in self._driver.dialect.pooling_tasks:
            raise unsupported("task", f"{job.task} runs only on the embedded engine")
        works = [partial(self._pool, job, *numbered) for numbered in enumerate(_batches(job.inputs))]
        async with aclosing(self._run(job.scope, works)) as batches:
            results = {number: vectors async for number, vectors in batches}
        return [vector for number in range(len(works)) for vector in results[number]]

    async def _pool(
        self, job: Pooling, number: int, inputs: Sequence[Tokens], emit: Callable[[Results], None]
    ) -> None:
        pool = partial(self._driver.pool, job=job, inputs=inputs)
        emit((number, await self._attempt(job.scope, sum(map(len, inputs)), pool)))


async def _report(work: Subtask[T], emit: Callable[[T | Exception | None], None]) -> None:
    """Emits the work's results, and then None or its failure."""
    try:
        await work(emit)
        emit(None)
    except Exception as error:
        emit(error)


def _batches(inputs: Sequence[Tokens]) -> Iterator[Sequence[Tokens]]:
    start = size = 0
    for index, tokens in enumerate(inputs):
        if index > start and (size + tokens.billed > BATCH_TOKENS or index - start == BATCH_INPUTS):
            yield inputs[start:index]
            start, size = index, 0
        size += tokens.billed
    yield inputs[start:]
