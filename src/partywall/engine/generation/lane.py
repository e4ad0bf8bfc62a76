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
from partywall.engine.generation.scheduler import Scheduler, Sequence, Work
from partywall.engine.models.decoder import Chunk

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

    def add(self, sequence: Sequence, choice: Choice | None, reply: Emit) -> None:
        self._entries[sequence] = _Entry(choice, reply)
        self.scheduler.add(sequence)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence in self._entries:
                self._remove(sequence)

    def end(self, error: PartywallError, tenant: str | None = None) -> None:
        """Fail one tenant's sequences, or everyone's."""
        for sequence in list(self._entries):
            if tenant in (None, sequence.claim.tenant.name):
                self._remove(sequence).reply(error)

    def tidy(self) -> None:
        self.pool.expire(self._clock())

    def step(self) -> None:
        self._run(self.scheduler.plan(self._clock()))

    def _run(self, plan: list[Work]) -> None:
        if not plan:
            return
        try:
            results = self._model.forward([self._chunk(work) for work in plan])
        except Exception as error:
            if len(plan) == 1:
                self._fail(plan[0].sequence, error)
            else:  # a step can be run again, so let each show whether it was the cause
                for work in plan:
                    self._run([work])
            return
        for work, logits in zip(plan, results, strict=True):
            try:
                self._record(work, logits)
            except Exception as error:
                self._fail(work.sequence, error)

    def _chunk(self, work: Work) -> Chunk:
        sequence, choice = work.sequence, self._entries[work.sequence].choice
        ids = sequence.ids[sequence.computed : sequence.computed + work.count]
        return Chunk(ids, sequence.computed, work.pages, choice.logits_wanted(work.count) if choice else 0)

    def _record(self, work: Work, logits: Logits | None) -> None:
        if logits is None:
            raise Fault("The model produced values that are not finite.", code="non_finite")
        self.scheduler.record(work)
        entry = self._entries[work.sequence]
        if entry.choice is None:
            if not work.sequence.pending:
                self._remove(work.sequence).reply(None)
            return
        for event in entry.choice.advance(logits):
            if isinstance(event, Ending):
                self.scheduler.start_sibling(work.sequence, self._clock())
                self._remove(work.sequence)
            entry.reply(event)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        log.error("a sequence failed", exc_info=error)
        failure = error if isinstance(error, PartywallError) else Fault("The engine failed on this request.")
        self._remove(sequence).reply(failure)

    def _remove(self, sequence: Sequence) -> _Entry:
        entry = self._entries.pop(sequence)
        self.scheduler.remove(sequence, self._clock())
        return entry
