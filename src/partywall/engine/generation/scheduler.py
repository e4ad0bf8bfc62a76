"""Chooses the tokens of each step. There are no prefill and decode phases, only one budget."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

from partywall.core.fairness import FairShare
from partywall.engine.cache.pool import PagePool
from partywall.engine.generation.working_area import Sequence, TenantQueue, WorkingArea

QUANTUM = 8
"""Tokens that any tenant may add to a step. So few cost little more than reading the weights does."""

HEAD_START = 4
"""A tenant that was idle has waited out a step, so it weighs this much more for one budget of tokens."""

COMPANY_SECONDS = 10
"""For this long after two tenants had work at once, steps are halved: whoever comes next waits less."""


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    count: int
    pages: list[int]


@dataclass(slots=True)
class _Account:
    """A tenant's use of the steps, for as long as it has work."""

    last_step: int
    tokens: int = 0
    debt: float = 0  # steps


class Scheduler:
    """Divides each step's tokens between the tenants whose sequences are in the working area."""

    def __init__(self, pool: PagePool, budget: int, on_fault: Callable[[Sequence, Exception], None]) -> None:
        self.area = WorkingArea(pool, budget, on_fault)
        self._pool = pool
        self._budget = budget
        self._fair: FairShare[TenantQueue] = FairShare()
        self._accounts: dict[TenantQueue, _Account] = {}
        self._alone_from = 0.0

    def plan(self, now: float) -> list[Work]:
        self.area.arrange()
        queues, step = self.area.queues.values(), self.area.step
        self._accounts = {queue: self._accounts.get(queue) or _Account(step) for queue in queues}
        if len(queues) > 1:
            self._alone_from = now + COMPANY_SECONDS
        room = self._budget if now >= self._alone_from else ceil(self._budget / 2)
        active = self._without_debtors({queue: self.area.runnable(queue) for queue in queues})
        shares = self._shares(active, room) if active else {}

        plan: list[Work] = []
        for queue in self._order(active):
            if granted := self._grant(active[queue], min(room, shares[queue]), plan):
                self._fair.charge(queue, granted, queue.weight)
                self._accounts[queue].tokens += granted
                self._accounts[queue].last_step = step
                room -= granted
        return plan

    def record(self, work: Work) -> None:
        """Note that the work was done, with finite results."""
        sequence = work.sequence
        if sequence.lease is None:
            raise RuntimeError("work was recorded for a sequence that never started")
        sequence.computed += work.count
        sequence.furthest = max(sequence.furthest, sequence.computed)
        self._pool.publish(sequence.lease, sequence.computed)

    def charge(self, sequence: Sequence, steps: float) -> None:
        """The sequence held everyone up for this long, outside the model. Its tenant sits out as much."""
        self._accounts[self.area.queues[sequence.claim.tenant.name]].debt += steps

    def _shares(self, active: dict[TenantQueue, list[Sequence]], room: int) -> dict[TenantQueue, int]:
        # A step takes as long as its tokens, and everyone in it waits. So nobody gets much more than
        # the tenant that asks least: one tenant's long prompts can't slow another's stream.
        weights = {
            queue: queue.weight * (HEAD_START if self._accounts[queue].tokens < self._budget else 1)
            for queue in active
        }
        least_asked = min(sum(each.pending for each in active[queue]) / weights[queue] for queue in active)
        level = min(room / sum(weights.values()), least_asked)
        lightest = min(queue.weight for queue in active)
        return {
            queue: ceil(max(QUANTUM * queue.weight / lightest, level * weights[queue])) for queue in active
        }

    def _order(self, active: dict[TenantQueue, list[Sequence]]) -> list[TenantQueue]:
        """Least served first. Newcomers always are that, so whoever missed a whole round goes ahead."""
        round_began = self.area.step - len(active)
        return sorted(
            self._fair.order(active), key=lambda queue: min(self._accounts[queue].last_step, round_began)
        )

    def _without_debtors(self, ready: dict[TenantQueue, list[Sequence]]) -> dict[TenantQueue, list[Sequence]]:
        """Debts are relative: where all that can run have one, the least is forgiven."""
        accounts = {queue: self._accounts[queue] for queue, sequences in ready.items() if sequences}
        forgiven = int(min((account.debt for account in accounts.values()), default=0))
        active = {}
        for queue, account in accounts.items():
            account.debt -= forgiven
            if account.debt >= 1:
                account.debt -= 1
            else:
                active[queue] = ready[queue]
        return active

    def _grant(self, sequences: list[Sequence], tokens: int, plan: list[Work]) -> int:
        """Streams take turns, but leave up to half to the prompts, which go in order of arrival."""
        streams = sorted((each for each in sequences if each.pending == 1), key=lambda each: each.last_step)
        prompts = [each for each in sequences if each.pending > 1]
        turns = tokens - min(tokens // 2, sum(prompt.pending for prompt in prompts))
        left = tokens
        for sequence in streams[:turns] + prompts:
            if not (left and (lease := sequence.lease)):
                break
            if count := min(left, sequence.pending, self._pool.reach(lease) - sequence.computed):
                if sequence.claim.cached_tokens is None:
                    sequence.claim.cached_tokens = lease.cached_tokens
                sequence.last_step = self.area.step
                plan.append(Work(sequence, count, self._pool.extend(lease, sequence.computed + count)))
                left -= count
        return tokens - left
