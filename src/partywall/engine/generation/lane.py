"""One decoder's share of the engine's thread: plan a step, run it, record it."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from partywall.core.errors import Fault, PartywallError
from partywall.core.jobs import Ending, Event
from partywall.engine.cache.pool import PagePool
from partywall.engine.generation.choice import Choice
from partywall.engine.generation.sampling import Logits
from partywall.engine.generation.scheduler import Scheduler, Work
from partywall.engine.generation.working_area import Sequence
from partywall.engine.models.network import Chunk

log = logging.getLogger(__name__)

Emit = Callable[[Event | PartywallError | None], object]
"""Takes a choice's events and its failure, if any. For a shared prefix, None means that it is warm."""


class Network(Protocol):
    def forward(self, chunks: list[Chunk]) -> list[Logits | None]: ...


@dataclass(frozen=True, slots=True)
class _Entry:
    choice: Choice | None
    reply: Emit


class GenerationLane:
    """Every method runs on the engine's thread."""

    def __init__(self, model: Network, pool: PagePool, budget: int, clock: Callable[[], float]) -> None:
        self.pool = pool
        self.scheduler = Scheduler(pool, budget, self._fail)
        self._model = model
        self._clock = clock
        self._entries: dict[Sequence, _Entry] = {}

    @property
    def busy(self) -> bool:
        return bool(self._entries)

    def add(self, sequence: Sequence, choice: Choice | None, reply: Emit, arrived: float) -> None:
        self.scheduler.area.add(sequence, arrived)
        self._entries[sequence] = _Entry(choice, reply)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """One that was paused first gets back the pages that it had, or others would make its retry miss."""
        for sequence in sequences:
            if sequence not in self._entries:
                continue
            if sequence.computed < sequence.furthest and sequence.claim.is_to_be_retained:
                del sequence.ids[sequence.furthest :]
                self._entries[sequence] = _Entry(None, lambda event: None)
            else:
                self._remove(sequence)

    def end(self, error: PartywallError, tenant: str | None = None) -> None:
        """Fail one tenant's sequences, or everyone's."""
        for sequence in list(self._entries):
            if tenant in (None, sequence.claim.tenant.name):
                self._remove(sequence).reply(error)

    def tidy(self) -> None:
        self.pool.allowances.expire(self._clock())

    def step(self) -> bool:
        plan = self.scheduler.plan(self._clock())
        if plan:
            self._run(plan)
        return bool(plan)

    def _run(self, plan: list[Work]) -> None:
        started = self._clock()
        try:
            results = self._model.forward([self._chunk(work) for work in plan])
        except Exception as error:
            if len(plan) == 1:
                self._fail(plan[0].sequence, error)
            else:  # a step can be run again, so let each show whether it was the cause
                for work in plan:
                    self._run([work])
            return
        step_seconds = self._clock() - started
        for work, logits in zip(plan, results, strict=True):
            try:
                self._record(work, logits, step_seconds)
            except Exception as error:
                self._fail(work.sequence, error)

    def _chunk(self, work: Work) -> Chunk:
        sequence, choice = work.sequence, self._entries[work.sequence].choice
        ids = sequence.ids[sequence.computed : sequence.computed + work.count]
        logits = choice.logits_wanted(work.count) if choice else 0
        return Chunk(ids, sequence.computed, work.pages, outputs=range(work.count - logits, work.count))

    def _record(self, work: Work, logits: Logits | None, step_seconds: float) -> None:
        if logits is None:
            raise Fault("The model produced values that are not finite.", code="non_finite")
        self.scheduler.record(work)
        entry = self._entries[work.sequence]
        if entry.choice is None:
            if not work.sequence.pending:
                self._remove(work.sequence).reply(None)
            return
        started = self._clock()
        events = entry.choice.advance(logits)
        if entry.choice.is_guided and step_seconds:  # a schema decides what its masks cost
            self.scheduler.charge(work.sequence, (self._clock() - started) / step_seconds)
        for event in events:
            if isinstance(event, Ending):
                self.scheduler.area.start_sibling(work.sequence)
                self._remove(work.sequence)
            entry.reply(event)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        log.error("a sequence failed", exc_info=error)
        failure = error if isinstance(error, PartywallError) else Fault("The engine failed on this request.")
        self._remove(sequence).reply(failure)

    def _remove(self, sequence: Sequence) -> _Entry:
        entry = self._entries.pop(sequence)
        self.scheduler.area.remove(sequence, self._clock())
        return entry
