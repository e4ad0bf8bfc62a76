"""Which replica a request goes to."""

from collections.abc import Collection, Sequence
from hashlib import blake2b

from partywall.core.errors import Unavailable
from partywall.core.queueing import FairQueue
from partywall.core.scope import Scope
from partywall.link import Unreachable
from partywall.upstream.replica import Replica, Seat

SPILL_MARGIN = 8  # a request leaves home once home runs this many more than twice the idlest replica


class Router:
    """Seats each request on a replica, and queues it fairly while they are full."""

    def __init__(self, replicas: Sequence[Replica], spill_over: bool | None) -> None:
        self._replicas = replicas
        self._spill_over = spill_over
        self._queue = FairQueue(Seat.leave)

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    async def acquire(self, scope: Scope, tokens: int, avoid: Collection[Replica] = ()) -> Seat:
        """A seat on a verified replica that is not one of `avoid`."""

        def take() -> Seat | None:
            replica = self._choose(scope, avoid)
            return replica.seat(scope) if replica else None

        return await self._queue.acquire(scope.tenant.name, take, tokens=tokens, weight=scope.tenant.weight)

    async def acquire_on(self, replica: Replica, scope: Scope) -> Seat:
        """A seat for verification, which alone may use a replica that isn't serving."""

        def take() -> Seat | None:
            if replica.facts is None:
                raise Unreachable("went down")
            return replica.seat(scope) if replica.has_room() else None

        return await self._queue.acquire(replica.url, take, tokens=1, weight=scope.tenant.weight)

    def release(self, seat: Seat) -> None:
        self._queue.release(seat)

    def dispatch(self) -> None:
        """Call it after any change to a replica."""
        self._queue.dispatch()

    def _choose(self, scope: Scope, avoid: Collection[Replica]) -> Replica | None:
        serving = [replica for replica in self._replicas if replica.serving and replica not in avoid]
        if not serving:
            raise Unavailable("No verified replica of this model is up. Try again shortly.", retry_after=5)
        held = self._queue.held_by(scope.tenant.name)
        if len(serving) == 1:
            return serving[0] if serving[0].has_room(held) else None

        # Rendezvous hashing: every gateway ranks alike, and a replica's loss moves only its own scopes.
        ranked = sorted(serving, key=lambda r: blake2b(r.url.encode(), key=scope.digest).digest())
        free = [replica for replica in ranked if replica.has_room(held)]
        if not free:
            return None
        if scope.single_use:
            return min(free, key=lambda replica: replica.running)
        if not self._spills_from(ranked[0]):
            return ranked[0] if ranked[0] in free else None
        bound = 2 * min(replica.running for replica in free) + SPILL_MARGIN
        return next(replica for replica in free if replica.running < bound)

    def _spills_from(self, home: Replica) -> bool:
        return "P2" not in home.promises if self._spill_over is None else self._spill_over
