"""Which replica a request goes to, and who goes next when they are full."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from partywall.core.errors import Unavailable
from partywall.core.fairness import FairShare
from partywall.core.scope import Scope
from partywall.upstream.link import Unreachable
from partywall.upstream.replica import Replica, Seat

SPILL_MARGIN = 8  # a request leaves home once home runs this many more than twice the idlest replica


@dataclass(frozen=True, slots=True)
class _Waiter:
    scope: Scope
    tokens: int
    choose: Callable[[], Replica | None]
    seat: asyncio.Future[Seat]


class Router:
    """Requests wait here and not in an engine's queue, which would serve them first come, first served."""

    def __init__(self, replicas: Sequence[Replica], spill_over: bool | None) -> None:
        self._replicas = replicas
        self._spill_over = spill_over
        self._queues: dict[str, deque[_Waiter]] = {}
        self._fair: FairShare[str] = FairShare()

    @property
    def waiting(self) -> int:
        return sum(not waiter.seat.done() for queue in self._queues.values() for waiter in queue)

    async def acquire(self, scope: Scope, tokens: int, avoid: Collection[Replica] = ()) -> Seat:
        """A seat on a verified replica that is not one of `avoid`."""
        return await self._wait(scope.tenant.name, scope, tokens, lambda: self._choose(scope, avoid))

    async def acquire_on(self, replica: Replica, scope: Scope) -> Seat:
        """A seat for verification, which alone may use a replica that isn't serving."""

        def choose() -> Replica | None:
            if replica.facts is None:
                raise Unreachable("went down")
            return replica if replica.has_room else None

        return await self._wait(replica.url, scope, 1, choose)

    def release(self, seat: Seat) -> None:
        seat.leave()
        self.dispatch()

    def dispatch(self) -> None:
        """Seat whoever can be. ChoiceRequest it after any change to a replica."""
        while self._queues and any(self._advance(party) for party in self._fair.order(self._queues)):
            pass

    async def _wait(
        self, party: str, scope: Scope, tokens: int, choose: Callable[[], Replica | None]
    ) -> Seat:
        if not self._queues and (replica := choose()):
            return replica.seat(scope)
        future: asyncio.Future[Seat] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(party, deque()).append(_Waiter(scope, tokens, choose, future))
        self.dispatch()
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                self.dispatch()
            elif not future.exception():  # seated in the same turn of the loop
                self.release(future.result())
            raise

    def _advance(self, party: str) -> bool:
        """Whether the first in this party's queue could leave it."""
        queue = self._queues[party]
        waiter = queue[0]
        if not waiter.seat.done():
            try:
                if not (replica := waiter.choose()):
                    return False
                waiter.seat.set_result(replica.seat(waiter.scope))
                self._fair.charge(party, waiter.tokens, waiter.scope.tenant.weight)
            except (Unavailable, Unreachable) as refusal:
                waiter.seat.set_exception(refusal)
        queue.popleft()
        if not queue:
            del self._queues[party]
        return True

    def _choose(self, scope: Scope, avoid: Collection[Replica]) -> Replica | None:
        serving = [replica for replica in self._replicas if replica.serving and replica not in avoid]
        if not serving:
            raise Unavailable("No verified replica of this model is up. Try again shortly.", retry_after=5)
        if len(serving) == 1:
            return serving[0] if serving[0].has_room else None

        # Rendezvous hashing: every gateway ranks alike, and a replica's loss moves only its own scopes.
        ranked = sorted(serving, key=lambda r: blake2b(r.url.encode(), key=scope.digest).digest())
        free = [replica for replica in ranked if replica.has_room]
        if not free:
            return None
        if scope.single_use:
            return min(free, key=lambda replica: replica.running)
        if not self._spills_from(ranked[0]):
            return ranked[0] if ranked[0].has_room else None
        bound = 2 * min(replica.running for replica in free) + SPILL_MARGIN
        return next(replica for replica in free if replica.running < bound)

    def _spills_from(self, home: Replica) -> bool:
        return "P2" not in home.promises if self._spill_over is None else self._spill_over
