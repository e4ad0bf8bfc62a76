"""Where requests wait for room on another server, whose own queue would serve them in order of arrival."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from partywall.core.errors import PartywallError
from partywall.core.fairness import FairShare

SeatT = TypeVar("SeatT", bound=Hashable)

MOST_KEPT_SEATS = 8


def seats_for(held: int, seats: int) -> int:
    """How many of all seats may be taken, if one more is for a party that holds `held`.

    A reply can't be paused from outside, and may keep its seat for minutes. So the last few are for
    parties that hold none.
    """
    return seats - min(seats // 8, MOST_KEPT_SEATS) if held else seats


@dataclass(frozen=True, slots=True)
class _Waiter(Generic[SeatT]):
    take: Callable[[], SeatT | None]
    tokens: int
    weight: float
    seat: asyncio.Future[SeatT]


class FairQueue(Generic[SeatT]):
    """Each party waits in a line of its own, and those that hold no seat go first.

    Among those, and then among the rest, goes the one that has been served fewest tokens.
    """

    def __init__(self, leave: Callable[[SeatT], None]) -> None:
        self._leave = leave
        self._lines: dict[str, deque[_Waiter[SeatT]]] = {}
        self._fair: FairShare[str] = FairShare()
        self._held: Counter[str] = Counter()
        self._holders: dict[SeatT, list[str]] = {}  # a list, since seats may be equal

    @property
    def waiting(self) -> int:
        return sum(not waiter.seat.done() for line in self._lines.values() for waiter in line)

    def held_by(self, party: str) -> int:
        return self._held[party]

    async def acquire(
        self, party: str, take: Callable[[], SeatT | None], *, tokens: int, weight: float
    ) -> SeatT:
        """`take` gives a seat, or None while there is no room, or raises if there never will be."""
        if not self._lines and (seat := take()) is not None:
            self._seat(party, seat)
            return seat
        future: asyncio.Future[SeatT] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(party, deque()).append(_Waiter(take, tokens, weight, future))
        self.dispatch()
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                self.dispatch()
            elif not future.exception():  # seated in the same turn of the loop
                self.release(future.result())
            raise

    def release(self, seat: SeatT) -> None:
        party = self._holders[seat].pop()
        if not self._holders[seat]:
            del self._holders[seat]
        self._held[party] -= 1
        if not self._held[party]:
            del self._held[party]
        self._leave(seat)
        self.dispatch()

    def dispatch(self) -> None:
        """Seat whoever can be. Call it after any change to what `take` would give."""
        while self._lines and any(self._advance(party) for party in self._order()):
            pass

    def _order(self) -> list[str]:
        return sorted(self._fair.order(self._lines), key=self._held.__contains__)

    def _seat(self, party: str, seat: SeatT) -> None:
        self._held[party] += 1
        self._holders.setdefault(seat, []).append(party)

    def _advance(self, party: str) -> bool:
        """Whether the first in this party's line could leave it."""
        line = self._lines[party]
        waiter = line[0]
        if not waiter.seat.done():
            try:
                if (seat := waiter.take()) is None:
                    return False
                self._seat(party, seat)
                waiter.seat.set_result(seat)
                self._fair.charge(party, waiter.tokens, waiter.weight)
            except PartywallError as refusal:
                waiter.seat.set_exception(refusal)
        line.popleft()
        if not line:
            del self._lines[party]
        return True
