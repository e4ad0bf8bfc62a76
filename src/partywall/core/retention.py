"""Which pages are kept: each tenant's best within its allowance, or the best of everyone's."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Literal, TypeVar

from sortedcontainers import SortedKeyList

Eviction = Literal["reserved", "pooled"]
PageT = TypeVar("PageT", bound=Hashable)
Rank = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Kept(Generic[PageT]):
    page: PageT = field(repr=False)
    tenant: str
    rank: Rank  # the lowest is evicted first
    expiry: float


class _Holding(Generic[PageT]):
    def __init__(self) -> None:
        self.by_rank: SortedKeyList[Kept[PageT], Rank] = SortedKeyList(key=attrgetter("rank"))
        self.by_expiry: SortedKeyList[Kept[PageT], Rank] = SortedKeyList(key=attrgetter("expiry", "rank"))


class Retention(Generic[PageT]):
    """An LRU whose order the caller gives, so that what stays doesn't depend on when each page was put.

    Methods that evict return what the caller must now free. `reserved` evicts a tenant's pages only to make
    room for its own. `pooled` evicts the lowest of anyone's, which shows each tenant how busy the others are.
    """

    def __init__(self, capacity: int, eviction: Eviction = "reserved") -> None:
        self.capacity = capacity
        self.allowances: Mapping[str, int] = {}
        self._pooled = eviction == "pooled"
        self._kept: dict[PageT, Kept[PageT]] = {}
        self._holdings: dict[str, _Holding[PageT]] = {}
        self._by_rank: SortedKeyList[Kept[PageT], Rank] = SortedKeyList(key=attrgetter("rank"))

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, page: PageT) -> bool:
        return page in self._kept

    def get(self, page: PageT) -> Kept[PageT] | None:
        return self._kept.get(page)

    def counts(self) -> dict[str, int]:
        return {tenant: len(holding.by_rank) for tenant, holding in self._holdings.items()}

    def set_allowances(self, allowances: Mapping[str, int]) -> list[Kept[PageT]]:
        """A tenant that is not named keeps nothing."""
        self.allowances = allowances
        return [kept for tenant in list(self._holdings) for kept in self.trim(tenant)]

    def put(self, page: PageT, tenant: str, rank: Rank, expiry: float) -> None:
        """Retain a page until the next `trim`, at least. One that is kept already never loses rank."""
        if page in self._kept:
            rank = max(rank, self.take(page).rank)
        if tenant not in self._holdings:
            self._holdings[tenant] = _Holding()
        kept = self._kept[page] = Kept(page, tenant, rank, expiry)
        for order in self._orders(tenant):
            order.add(kept)

    def take(self, page: PageT) -> Kept[PageT]:
        """Stop retaining a page."""
        kept = self._kept.pop(page)
        for order in self._orders(kept.tenant):
            order.remove(kept)
        if not self._holdings[kept.tenant].by_rank:
            del self._holdings[kept.tenant]
        return kept

    def trim(self, tenant: str) -> list[Kept[PageT]]:
        """Evict what is over the tenant's allowance, and then over the capacity, lowest first."""
        evicted = []
        if (holding := self._holdings.get(tenant)) and not (self._pooled and tenant in self.allowances):
            excess = len(holding.by_rank) - self.allowances.get(tenant, 0)
            evicted = [self.take(holding.by_rank[0].page) for _ in range(excess)]
        return evicted + [self.take(self._by_rank[0].page) for _ in range(len(self) - self.capacity)]

    def expire(self, now: float, tenant: str | None = None) -> list[Kept[PageT]]:
        """Evict what has outlived its TTL: one tenant's, or everyone's."""
        evicted = []
        for name in list(self._holdings) if tenant is None else [tenant]:
            while (holding := self._holdings.get(name)) and holding.by_expiry[0].expiry <= now:
                evicted.append(self.take(holding.by_expiry[0].page))
        return evicted

    def drop(self, tenant: str) -> list[Kept[PageT]]:
        """Evict all of a tenant's, lowest first."""
        holding = self._holdings.get(tenant)
        return [self.take(kept.page) for kept in list(holding.by_rank)] if holding else []

    def _orders(self, tenant: str) -> list["SortedKeyList[Kept[PageT], Rank]"]:
        holding = self._holdings[tenant]
        return [holding.by_rank, holding.by_expiry, self._by_rank]
