"""One encoder's share of the engine's thread: fill a batch fairly, run it, record it."""

import logging
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import numpy as np

from partywall.core.errors import Fault, PartywallError
from partywall.core.fairness import FairShare
from partywall.core.jobs import Pooling
from partywall.core.vectors import Floats
from partywall.engine.models.encoder import Passage
from partywall.engine.pooling.model import PoolingModel, maxsim

log = logging.getLogger(__name__)

_NO_RESULT = np.zeros(0, np.float32)


@dataclass(eq=False, slots=True)
class Request:
    """A job in progress. All that is kept for it is here, and goes with it."""

    job: Pooling
    reply: Callable[[list[Floats] | PartywallError], object]
    planned: int = 0  # how many inputs have been put in a batch
    results: list[Floats] = field(default_factory=list, repr=False)
    query: Floats = field(default_factory=lambda: _NO_RESULT, repr=False)  # the latest query's vectors

    @property
    def tenant(self) -> str:
        return self.job.scope.tenant.name


@dataclass(frozen=True, slots=True)
class _Work:
    request: Request
    index: int
    passage: Passage


@dataclass(frozen=True, slots=True)
class _LongInput:
    """One that is over the budget. It takes many steps, so that other models get their turns."""

    work: _Work
    steps: Generator[None, None, Floats | None]


class PoolingLane:
    """Every method runs on the engine's thread. Tenants share by tokens, and one's requests take turns."""

    def __init__(self, model: PoolingModel, budget: int) -> None:
        self.model = model
        self.requests: set[Request] = set()
        self._budget = budget
        self._queues: dict[str, deque[Request]] = {}  # by tenant: the requests with inputs yet to plan
        self._fair: FairShare[str] = FairShare()
        self._long: _LongInput | None = None

    @property
    def busy(self) -> bool:
        return bool(self.requests)

    def add(self, request: Request) -> None:
        self.requests.add(request)
        self._queues.setdefault(request.tenant, deque()).append(request)

    def cancel(self, request: Request) -> None:
        if request in self.requests:
            self._remove(request)

    def end(self, error: PartywallError, tenant: str | None = None) -> None:
        """Fail one tenant's requests, or everyone's."""
        for request in [request for request in self.requests if tenant in (None, request.tenant)]:
            self._remove(request)
            request.reply(error)

    def tidy(self) -> None:
        """Nothing is retained between requests."""

    def step(self) -> bool:
        if self._long:
            self._advance(self._long)
        elif len((plan := self._plan())[0].passage.ids) > self._budget:
            self._long = _LongInput(plan[0], self.model.encoder.forward_in_steps(plan[0].passage))
        else:
            self._run(plan)
        return True

    def _plan(self) -> list[_Work]:
        plan: list[_Work] = []
        room = self._budget
        self._fair.order(self._queues)
        while self._queues:
            tenant = min(self._queues, key=self._fair.served)
            queue = self._queues[tenant]
            request = queue[0]
            passage = self.model.passage(request.job, request.planned)
            # Attention needs a whole input at once, so one that is over the budget gets a batch to itself.
            if plan and len(passage.ids) > room:
                break
            plan.append(_Work(request, request.planned, passage))
            room -= len(passage.ids)
            self._fair.charge(tenant, len(passage.ids), request.job.scope.tenant.weight)
            request.planned += 1
            if request.planned == len(request.job.inputs):
                self._dequeue(request)
            else:
                queue.rotate(-1)
        return plan

    def _run(self, plan: list[_Work]) -> None:
        try:
            states = self.model.encoder.forward([work.passage for work in plan])
        except Exception as error:
            if len(plan) == 1:
                self._fail(plan[0].request, error)
            else:  # let each input show whether it was the cause
                for work in plan:
                    if work.request in self.requests:
                        self._run([work])
            return
        for work, own_states in zip(plan, states, strict=True):
            if work.request in self.requests:
                self._record_or_fail(work, own_states)

    def _advance(self, long: _LongInput) -> None:
        try:
            next(long.steps)
        except StopIteration as end:
            self._long = None
            self._record_or_fail(long.work, end.value)
        except Exception as error:
            self._fail(long.work.request, error)

    def _record_or_fail(self, work: _Work, states: Floats | None) -> None:
        try:
            self._record(work, states)
        except Exception as error:
            self._fail(work.request, error)

    def _record(self, work: _Work, states: Floats | None) -> None:
        request, job = work.request, work.request.job
        with np.errstate(all="ignore"):
            result = None if states is None else self.model.result(job, work.index, work.passage, states)
        if result is None or not np.isfinite(result).all():
            raise Fault("The model produced values that are not finite.", code="non_finite")
        if job.task == "maxsim" and work.index in job.queries:
            request.query, result = result, _NO_RESULT
        elif job.task == "maxsim":
            result = maxsim(request.query, result)
        request.results.append(result)
        if len(request.results) == len(job.inputs):
            self._remove(request)
            request.reply(request.results)

    def _fail(self, request: Request, error: Exception) -> None:
        log.error("a pooling request failed", exc_info=error)
        self._remove(request)
        request.reply(
            error if isinstance(error, PartywallError) else Fault("The engine failed on this request.")
        )

    def _remove(self, request: Request) -> None:
        self.requests.remove(request)
        request.query = _NO_RESULT
        if self._long and self._long.work.request is request:
            self._long.steps.close()
            self._long = None
        if request.planned < len(request.job.inputs):
            self._dequeue(request)

    def _dequeue(self, request: Request) -> None:
        self._queues[request.tenant].remove(request)
        if not self._queues[request.tenant]:
            del self._queues[request.tenant]
