"""Which idle pages are kept: each tenant's own LRU and TTL, or one LRU over all of them."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, Literal, TypeVar

Eviction = Literal["reserved", "pooled"]
PageT = TypeVar("PageT", bound=Hashable)


class Retention(Generic[PageT]):
    """Methods that evict return the pages that the caller must now free.

    `reserved` evicts a tenant's pages only to make room for its own. `pooled` evicts the oldest of
    anyone's, which shows each tenant how busy the others are.
    """

    def __init__(self, capacity: int, eviction: Eviction) -> None:
        self._capacity = capacity
        self._pooled = eviction == "pooled"
        self._expiries: dict[str, OrderedDict[PageT, float]] = {}  # by tenant, oldest first
        self._tenants: OrderedDict[PageT, str] = OrderedDict()  # every page, oldest first
        self.allowances: Mapping[str, int] = {}

    def __len__(self) -> int:
        return len(self._tenants)

    def __contains__(self, page: PageT) -> bool:
        return page in self._tenants

    def counts(self) -> dict[str, int]:
        return {tenant: len(pages) for tenant, pages in self._expiries.items()}

    def set_allowances(self, allowances: Mapping[str, int]) -> list[PageT]:
        """A tenant that is not named keeps nothing."""
        self.allowances = allowances
        return [page for tenant in list(self._expiries) for page in self._trim(tenant)]

    def keep(self, tenant: str, pages: Iterable[PageT], expiry: float) -> list[PageT]:
        """Retain the pages of one sequence, given first to last."""
        # The last page ages first, since a page is useless without those before it.
        for page in reversed(list(pages)):
            self._expiries.setdefault(tenant, OrderedDict())[page] = expiry
            self._tenants[page] = tenant
        return self._trim(tenant) + self.resize(self._capacity)

    def resize(self, capacity: int) -> list[PageT]:
        self._capacity = capacity
        return [self.take(next(iter(self._tenants))) for _ in range(len(self._tenants) - capacity)]

    def take(self, page: PageT) -> PageT:
        """Stop retaining a page."""
        tenant = self._tenants.pop(page)
        del self._expiries[tenant][page]
        if not self._expiries[tenant]:
            del self._expiries[tenant]
        return page

    def expire(self, now: float, tenant: str | None = None) -> list[PageT]:
        """Evict what has outlived its TTL: one tenant's, or everyone's."""
        evicted = []
        for name in list(self._expiries) if tenant is None else [tenant]:
            pages = self._expiries.get(name)
            while pages and next(iter(pages.values())) <= now:
                evicted.append(self.take(next(iter(pages))))
        return evicted

    def drop(self, tenant: str) -> list[PageT]:
        return [self.take(page) for page in list(self._expiries.get(tenant, ()))]

    def _trim(self, tenant: str) -> list[PageT]:
        pages = self._expiries.get(tenant, OrderedDict())
        excess = len(pages) - self.allowances.get(tenant, 0)
        if self._pooled and tenant in self.allowances:
            excess = 0
        return [self.take(next(iter(pages))) for _ in range(excess)]
