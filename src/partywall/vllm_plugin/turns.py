"""Which waiting requests start at each step, and which running ones are paused for them.

Each tenant has a line of its own. A tenant with nothing running is *due*, and due tenants go first, in the
order in which they became so. Then goes whoever holds least. Nobody passes a request that doesn't fit.

If the first due request doesn't fit, and TURN decoding steps have passed since anything started, sequences
of the tenant that holds most are paused. So every sequence advances between two pauses, and ends.
"""

import heapq
from collections import deque
from collections.abc import Sequence

from partywall.vllm_plugin.claims import PLUGIN, BlockClaim, Room

TURN = 64
MOST_OFFERS = 32  # in one step; bounds the planning that is in vain when vLLM's token budget runs out


class Turns:
    """It only plans. The scheduler reports what vLLM then does, which may be less."""

    def __init__(self, seats: int) -> None:
        """`seats` is how many sequences vLLM runs at once."""
        self._seats = seats
        self._lines: dict[str, deque[BlockClaim]] = {}
        self._running: dict[str, list[BlockClaim]] = {}  # by tenant, oldest first
        self._due: dict[str, None] = {}  # in order
        self._rests_until: dict[BlockClaim, int] = {}  # the step from which a paused claim can be due
        self._refused: BlockClaim | None = None
        self._step = 0
        self._last_pause = -1
        self._steps_since_start = 0

    def add(self, claim: BlockClaim) -> None:
        self._lines.setdefault(claim.tenant, deque()).append(claim)

    def next_step(self, *, is_decoding: bool) -> None:
        """It `is_decoding` unless a prompt is still being computed."""
        self._step += 1
        self._steps_since_start += is_decoding
        due = {
            tenant: None
            for tenant, line in self._lines.items()
            if tenant not in self._running and self._rests_until.get(line[0], 0) <= self._step
        }
        self._due = {tenant: None for tenant in self._due if tenant in due} | due

    def victim(self, room: Room) -> BlockClaim | None:
        """The claim to pause now. Ask again once it is paused."""
        first = self._first_due()
        if first is None or not self._running or self._steps_since_start < TURN:
            return None
        if first.pages <= room.free and self._free_seats() and first is not self._refused:
            return None
        greediest = max(self._running.values(), key=lambda claims: self._share(claims, room))
        return greediest[-1]  # its newest has least to compute again

    def offers(self, room: Room) -> list[BlockClaim]:
        """Claims that may all start in this step, in order."""
        free, seats = room.free, min(self._free_seats(), MOST_OFFERS)
        # Every request waits for the prefixes, and vLLM can't resume one in the step that paused it.
        if PLUGIN in self._lines or PLUGIN in self._running or self._last_pause == self._step:
            first = self._first_due()
            return [first] if first and first.pages <= free and seats else []

        holdings = {tenant: list(self._running.get(tenant, ())) for tenant in self._lines}
        lines = {tenant: iter(line) for tenant, line in self._lines.items()}
        order = [
            (-1.0 if tenant in self._due else self._share(holdings[tenant], room), place, tenant)
            for place, tenant in enumerate(self._due | dict.fromkeys(self._lines))
        ]
        heapq.heapify(order)
        offers: list[BlockClaim] = []
        while order and len(offers) < seats:
            _, place, tenant = heapq.heappop(order)
            claim, held = next(lines[tenant], None), holdings[tenant]
            if claim is None or _must_wait_for_its_own(claim, held, room):
                continue
            if claim.pages > free:
                break
            free -= claim.pages
            offers.append(claim)
            held.append(claim)
            heapq.heappush(order, (self._share(held, room), place, tenant))
        return offers

    def started(self, claim: BlockClaim) -> None:
        self.remove(claim)
        self._running.setdefault(claim.tenant, []).append(claim)
        self._due.pop(claim.tenant, None)
        self._steps_since_start = 0

    def refused(self, claim: BlockClaim) -> None:
        """vLLM had no blocks for an offered claim, as happens in the reduced mode."""
        self._refused = claim

    def paused(self, claim: BlockClaim, *, rest: int) -> None:
        """It resumes as soon as there is room, but pauses no other for `rest` steps."""
        self.remove(claim)
        self._lines.setdefault(claim.tenant, deque()).appendleft(claim)
        self._rests_until[claim] = self._step + rest
        self._last_pause, self._refused = self._step, None

    def wake(self, claim: BlockClaim) -> None:
        """End a paused claim's rest."""
        self._rests_until.pop(claim, None)

    def remove(self, claim: BlockClaim) -> None:
        self.wake(claim)
        if self._refused is claim:
            self._refused = None
        for by_tenant in (self._running, self._lines):
            if claim in (claims := by_tenant.get(claim.tenant, [])):
                claims.remove(claim)
                if not claims:
                    del by_tenant[claim.tenant]
                return

    def _first_due(self) -> BlockClaim | None:
        if PLUGIN in self._running:
            return None
        tenant = PLUGIN if PLUGIN in self._lines else next(iter(self._due), None)
        return None if tenant is None else self._lines[tenant][0]

    def _free_seats(self) -> int:
        return self._seats - sum(map(len, self._running.values()))

    def _share(self, claims: Sequence[BlockClaim], room: Room) -> float:
        """Of the pages or of the seats, whichever is more."""
        return max(sum(claim.pages for claim in claims) / room.total, len(claims) / self._seats)


def _must_wait_for_its_own(claim: BlockClaim, held: Sequence[BlockClaim], room: Room) -> bool:
    # A replay stands for a request that has ended, so the next one must find the cache as that left it.
    over_limit = claim.pages + sum(other.pages for other in held) > room.per_tenant
    return over_limit or any(other.replays for other in held)
