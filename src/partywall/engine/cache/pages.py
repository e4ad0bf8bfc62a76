"""The pages of memory: which are free, who holds the rest, and the index that finds them."""

from collections import Counter
from collections.abc import Callable

from partywall.core.scope import Scope
from partywall.engine.cache.lease import Page


class Pages:
    """Zeroes and frees a page as soon as nothing holds it, and counts those in use by tenant."""

    def __init__(self, count: int, zero: Callable[[int], None], is_retained: Callable[[Page], bool]) -> None:
        self.free = [Page(number) for number in reversed(range(count))]
        self.index: dict[bytes, Page] = {}
        self.pinned: set[Page] = set()
        self.in_use: Counter[str] = Counter()  # by tenant, with what is reserved
        self.total_in_use = 0
        self._zero = zero
        self._is_retained = is_retained

    def find(self, key: bytes, scope: Scope | None) -> Page | None:
        """Keys already descend from the scope. This check stands even if that ever breaks."""
        page = self.index.get(key)
        if page and (page.scope and page.scope.digest) != (scope and scope.digest):
            raise RuntimeError("a cache key led to a page of another scope")
        return page

    def allocate(self, scope: Scope | None) -> Page:
        page = self.free.pop()
        self._zero(page.number)
        page.scope = scope
        return self.hold(page, leases=1)

    def hold(self, page: Page, *, leases: int = 0, transfers: int = 0) -> Page:
        """Add holders to a page, or take some away."""
        was_in_use = page.is_in_use
        page.leases += leases
        page.transfers += transfers
        self.charge(page.tenant, page.is_in_use - was_in_use)
        self.free_if_unused(page)
        return page

    def charge(self, tenant: str, pages: int) -> None:
        self.total_in_use += pages
        self.in_use[tenant] += pages
        if not self.in_use[tenant]:
            del self.in_use[tenant]

    def add_to_index(self, page: Page, key: bytes) -> None:
        """One that has no scope is a shared prefix's, and is pinned."""
        page.key, self.index[key] = key, page
        if page.scope is None:
            self.charge(page.tenant, -page.is_in_use)
            page.pinned = True
            self.pinned.add(page)

    def unpin(self, page: Page) -> None:
        """Running sequences keep it, in the working area, and no other can find it."""
        self._remove_from_index(page)
        self.pinned.remove(page)
        page.pinned = False
        self.charge(page.tenant, page.is_in_use)
        self.free_if_unused(page)

    def free_if_unused(self, page: Page) -> None:
        if not (page.leases or page.transfers or page.pinned or self._is_retained(page)):
            self._remove_from_index(page)
            page.scope = None
            self._zero(page.number)  # now, so that nothing outlives its TTL; `allocate` zeroes again
            self.free.append(page)

    def _remove_from_index(self, page: Page) -> None:
        if page.key:
            del self.index[page.key]
            page.key = None
