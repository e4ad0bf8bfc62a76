"""Weighted fair service: whoever has been served least goes next."""

from collections.abc import Iterable
from typing import Generic, TypeVar

PartyT = TypeVar("PartyT")


class FairShare(Generic[PartyT]):
    """Counts the service of the parties that have work. Being idle earns no credit."""

    def __init__(self) -> None:
        self._served: dict[PartyT, float] = {}

    def order(self, active: Iterable[PartyT]) -> list[PartyT]:
        """The active parties, least served first. A newcomer starts level with the least served."""
        parties = list(active)
        floor = min((self._served[party] for party in parties if party in self._served), default=0.0)
        self._served = {party: self._served.get(party, floor) for party in parties}
        return sorted(parties, key=self._served.__getitem__)

    def served(self, party: PartyT) -> float:
        return self._served[party]

    def charge(self, party: PartyT, amount: float, weight: float = 1.0) -> None:
        self._served[party] += amount / weight
