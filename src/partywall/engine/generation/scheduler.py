"""Chooses the tokens of each step. There are no prefill and decode phases, only one budget."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil

from partywall.core.fairness import FairShare
from partywall.engine.cache.pool import Claim, Lease, PagePool, Wait

QUANTUM = 8
"""Tokens that any tenant may add to a step. So few cost little more than reading the weights does."""


@dataclass(eq=False, slots=True)
class Sequence:
    claim: Claim
    ids: list[int] = field(repr=False)  # the prompt, then the output so far
    computed: int = 0
    lease: Lease | None = None

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    count: int
    pages: list[int]


@dataclass(slots=True)
class _Queue:
    weight: float
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)

    @property
    def demand(self) -> int:
        return sum(sequence.pending for sequence in self.running)


class Scheduler:
    """Starts the sequences that the pool has room for, and divides each step's tokens between tenants."""

    def __init__(self, pool: PagePool, budget: int, on_fault: Callable[[Sequence, Exception], None]) -> None:
        """`on_fault` hears of a sequence that the pool refuses to serve, and must `remove` it."""
        self.queues: dict[str, _Queue] = {}  # of the tenants that have work
        self._pool = pool
        self._budget = budget
        self._on_fault = on_fault
        self._fair: FairShare[str] = FairShare()

    def add(self, sequence: Sequence) -> None:
        tenant = sequence.claim.tenant
        queue = self.queues.setdefault(tenant.name, _Queue(tenant.weight))
        queue.weight = tenant.weight
        queue.waiting.append(sequence)

    def plan(self, now: float) -> list[Work]:
        order = {name: self.queues[name] for name in self._fair.order(self.queues)}
        for queue in order.values():
            if self._start(queue, now) is Wait.FOR_ROOM:
                break  # or small requests would overtake a large one for ever
        active = {name: queue for name, queue in order.items() if queue.running}
        if not active:
            return []

        # A step takes as long as its tokens, and everyone in it waits. So nobody gets much more than
        # the tenant that asks least: one tenant's long prompts can't slow another's stream.
        lightest = min(queue.weight for queue in active.values())
        even_share = self._budget / sum(queue.weight for queue in active.values())
        least_asked = min(queue.demand / queue.weight for queue in active.values())
        level = max(QUANTUM / lightest, min(even_share, least_asked))

        plan: list[Work] = []
        room = self._budget
        for name, queue in active.items():
            granted = self._grant(queue, min(room, ceil(level * queue.weight)), plan)
            self._fair.charge(name, granted, queue.weight)
            room -= granted
        return plan

    def record(self, work: Work) -> None:
        """Note that the work was done, with finite results."""
        sequence = work.sequence
        if sequence.lease is None:
            raise RuntimeError("work was recorded for a sequence that never started")
        sequence.computed += work.count
        self._pool.publish(sequence.lease, sequence.ids, sequence.computed)

    def remove(self, sequence: Sequence, now: float) -> None:
        name = sequence.claim.tenant.name
        queue = self.queues[name]
        if sequence.lease:
            queue.running.remove(sequence)
            self._pool.release(sequence.lease, now)
        else:
            queue.waiting.remove(sequence)
        if not queue.waiting and not queue.running:
            del self.queues[name]

    def start_sibling(self, sequence: Sequence, now: float) -> None:
        """Before a sequence is removed, start the next of its request, while the pages they share are held.

        Otherwise those might not be retained, and would be computed again for each of `n` choices.
        """
        queue = self.queues[sequence.claim.tenant.name]
        if queue.waiting and queue.waiting[0].claim.scope is sequence.claim.scope:
            self._start_next(queue, now)

    def _start(self, queue: _Queue, now: float) -> Wait | None:
        # A sequence that would only sit there would hold pages, and miss those computed meanwhile.
        while queue.waiting and queue.demand < self._budget:
            if wait := self._start_next(queue, now):
                return wait
        return None

    def _start_next(self, queue: _Queue, now: float) -> Wait | None:
        sequence = queue.waiting[0]
        try:
            lease = self._pool.lease(sequence.claim, now)
        except RuntimeError as error:
            self._on_fault(sequence, error)
            return None
        if isinstance(lease, Wait):
            return lease
        sequence.lease, sequence.computed = lease, lease.cached_tokens
        queue.running.append(queue.waiting.popleft())
        return None

    def _grant(self, queue: _Queue, tokens: int, plan: list[Work]) -> int:
        """Streams take turns, but leave up to half to the prompts, which go in order of arrival."""
        streams = [sequence for sequence in queue.running if sequence.pending == 1]
        prompts = [sequence for sequence in queue.running if sequence.pending > 1]
        turns = tokens - min(tokens // 2, sum(prompt.pending for prompt in prompts))
        queue.running = streams[turns:] + streams[:turns] + prompts
        left = tokens
        for sequence in streams[:turns] + prompts:
            if left and sequence.lease:
                count = min(left, sequence.pending)
                pages = self._pool.extend(sequence.lease, sequence.computed + count)
                plan.append(Work(sequence, count, pages))
                left -= count
        return tokens - left
