"""Which sequences hold pages: starts them, pauses them, and sees that no tenant starves.

A tenant that has work and can't run any of it is *stopped*, and stands in one line with the others that are.
The first in line gets a *turn*: its oldest sequence runs, and can't be paused, until it has its prompt and
TURN more tokens. A short one borrows pages that long prompts have yet to reach. Otherwise any sequence that
is not in a turn may be paused for it. If that wouldn't be enough, only those in a turn run, and every other
tenant joins the line. So each other tenant has at most one turn before a new request starts, and a paused
sequence gains TURN tokens each time that it comes round.

A paused sequence gives up its pages, and later computes them again, to the same bits.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from partywall.engine.cache.lease import Claim, Lease, NoRoom, Wait
from partywall.engine.cache.pool import PagePool

TURN = 64


@dataclass(eq=False, slots=True)
class Sequence:
    claim: Claim
    computed: int = 0
    lease: Lease | None = None
    furthest: int = 0  # that it has computed, which is more than `computed` after a pause
    turn_ends: int = 0  # at this length
    last_step: int = 0

    @property
    def ids(self) -> list[int]:
        return self.claim.ids

    @property
    def pending(self) -> int:
        return len(self.claim.ids) - self.computed

    @property
    def is_in_turn(self) -> bool:
        return len(self.claim.ids) < self.turn_ends


@dataclass(eq=False, slots=True)
class TenantQueue:
    name: str
    weight: float
    waiting: deque[Sequence] = field(default_factory=deque)  # the paused ones first
    running: list[Sequence] = field(default_factory=list)  # oldest first
    stopped_at: int | None = None  # a step

    @property
    def due(self) -> float:
        """The step from which it stands in line.

        A paused sequence first waits for free room, a step for each token that it must compute again.
        Otherwise two long ones that don't fit together would spend their time undoing each other.
        """
        if self.stopped_at is None:
            return float("inf")
        is_paused = not self.running and self.waiting[0].furthest > 0
        return self.stopped_at + (len(self.waiting[0].ids) if is_paused else 0)

    @property
    def pausable(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_in_turn]


class WorkingArea:
    def __init__(self, pool: PagePool, budget: int, on_fault: Callable[[Sequence, Exception], None]) -> None:
        """`on_fault` hears of a sequence that the pool refuses to serve, and must `remove` it."""
        self.queues: dict[str, TenantQueue] = {}  # of the tenants that have work
        self.step = 0
        self.pauses = 0
        self._pool = pool
        self._budget = budget
        self._on_fault = on_fault
        self._is_line_blocked = False
        self._short_of_room: TenantQueue | None = None

    def add(self, sequence: Sequence, now: float) -> None:
        tenant = sequence.claim.tenant
        self._pool.arrive(sequence.claim, now)
        if tenant.name not in self.queues:
            self.queues[tenant.name] = TenantQueue(tenant.name, tenant.weight, stopped_at=self.step)
        queue = self.queues[tenant.name]
        queue.weight = tenant.weight
        queue.waiting.append(sequence)

    def remove(self, sequence: Sequence, now: float) -> None:
        queue = self.queues[sequence.claim.tenant.name]
        (queue.running if sequence.lease else queue.waiting).remove(sequence)
        self._pool.leave(sequence.claim, sequence.lease, now)
        if not queue.running:
            self._stop(queue)
            if not queue.waiting:
                del self.queues[queue.name]

    def arrange(self) -> None:
        """Settle who holds pages in the next step."""
        self.step += 1
        queues = list(self.queues.values())
        for queue in queues:
            for sequence in list(queue.running):
                self._keep_running(sequence)

        line = sorted((queue for queue in queues if queue.due <= self.step), key=lambda queue: queue.due)
        self._is_line_blocked = not all(self._give_turn(queue) for queue in line)
        if self._is_line_blocked:
            for queue in queues:
                if not any(sequence.is_in_turn for sequence in queue.running):
                    self._stop(queue)
            return

        self._short_of_room = None
        for queue in sorted(queues, key=self._held_by):
            if isinstance(self._start_enough(queue), NoRoom):
                self._short_of_room = queue
                break  # or small requests would overtake a large one

    def runnable(self, queue: TenantQueue) -> list[Sequence]:
        return [
            sequence
            for sequence in queue.running
            if sequence.lease and not sequence.lease.reads
            if sequence.computed < self._pool.reach(sequence.lease)
            if sequence.is_in_turn or not self._is_line_blocked
        ]

    def start_sibling(self, sequence: Sequence) -> None:
        """Before a sequence is removed, start the next of its request, while the pages they share are held.

        Otherwise those might not be retained, and would be computed again for each of `n` choices.
        """
        queue = self.queues[sequence.claim.tenant.name]
        jumps_a_queue = self._is_line_blocked or self._short_of_room not in (None, queue)
        if not jumps_a_queue and queue.waiting and queue.waiting[0].claim.visit is sequence.claim.visit:
            self._start_next(queue)

    def _keep_running(self, sequence: Sequence) -> None:
        """Find a page for its next token, or pause it."""
        if sequence.lease and sequence.lease.is_spoiled:
            self._put_back(sequence)
        while sequence.lease and not self._pool.reserve(sequence.lease, len(sequence.ids)):
            self._pause(self._next_to_pause() or sequence)
        # If it has lent its pages and nobody can be paused, the borrower's turn will soon be over.
        while sequence.lease and self._pool.reach(sequence.lease) <= sequence.computed:
            if (other := self._next_to_pause()) is None:
                break
            self._pause(other)

    def _give_turn(self, queue: TenantQueue) -> bool:
        """False if it has to wait for the turns of others to end."""
        if queue.running:
            self._begin_turn(queue)
        while not queue.running and queue.waiting and queue.due <= self.step:
            match self._start_next(queue, may_borrow=True):
                case Wait():
                    break
                case NoRoom(pages):
                    sequence = self._next_to_pause()
                    if sequence is None or self._pausable_pages() < pages:
                        return False
                    self._pause(sequence)
        return True

    def _start_enough(self, queue: TenantQueue) -> Wait | NoRoom | None:
        # A sequence that would only sit there would hold pages, and miss those computed meanwhile.
        while queue.waiting and sum(sequence.pending for sequence in queue.running) < self._budget:
            if refusal := self._start_next(queue):
                return refusal
        return None

    def _start_next(self, queue: TenantQueue, *, may_borrow: bool = False) -> Wait | NoRoom | None:
        sequence = queue.waiting[0]
        tokens = min(len(sequence.ids) + TURN, sequence.claim.most_tokens)
        try:
            lease = self._pool.lease(sequence.claim, tokens, may_borrow=may_borrow)
        except RuntimeError as error:
            self._on_fault(sequence, error)
            return None
        if not isinstance(lease, Lease):
            return lease
        sequence.lease, sequence.computed = lease, lease.cached_tokens
        queue.running.append(queue.waiting.popleft())
        if len(queue.running) == 1:
            self._begin_turn(queue)
        return None

    def _begin_turn(self, queue: TenantQueue) -> None:
        oldest = queue.running[0]
        oldest.turn_ends, queue.stopped_at = len(oldest.ids) + TURN, None

    def _stop(self, queue: TenantQueue) -> None:
        if queue.stopped_at is None:
            queue.stopped_at = self.step

    def _held_by(self, queue: TenantQueue) -> int:
        return self._pool.pages.in_use[queue.name]

    def _next_to_pause(self) -> Sequence | None:
        """The youngest sequence of the tenant that holds most."""
        candidates = [queue for queue in self.queues.values() if queue.pausable]
        if not candidates:
            return None
        return max(candidates, key=self._held_by).pausable[-1]

    def _pausable_pages(self) -> int:
        leases = [each.lease for queue in self.queues.values() for each in queue.pausable if each.lease]
        held = {page for lease in leases for page in lease.pages if not page.pinned}
        return len(held) + sum(lease.reserved for lease in leases)

    def _pause(self, sequence: Sequence) -> None:
        self.pauses += 1
        self._put_back(sequence)

    def _put_back(self, sequence: Sequence) -> None:
        queue = self.queues[sequence.claim.tenant.name]
        if sequence.lease:
            self._pool.release(sequence.lease)
        sequence.lease, sequence.computed, sequence.turn_ends = None, 0, 0
        queue.running.remove(sequence)
        queue.waiting.appendleft(sequence)
        if not queue.running:
            self._stop(queue)
