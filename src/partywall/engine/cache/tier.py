"""Which pages are on disk. Like the pool it touches no file, tensor or clock: a `PageStore` does."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

from partywall.core.partition import divide
from partywall.core.retention import Kept, Rank, Retention
from partywall.core.scope import Scope, TenantPolicy
from partywall.engine.cache.lease import Page

_BEFORE_THIS_RUN = -1


class PageStore(Protocol):
    """Every call returns at once. One tenant's take effect in order, and call back on the same thread."""

    @property
    def is_open(self) -> bool:
        """False while another server has it, or the model's successor."""

    def keep_only(self, tenants: Collection[str]) -> None:
        """Destroy the pages of all other tenants."""

    def scan(
        self, tenant: str, found: Callable[[Mapping[bytes, int]], None], done: Callable[[], None]
    ) -> None:
        """Tell of a tenant's pages, some at a time: each one's key, and its `used_ns`."""

    def write(
        self, scope: Scope, key: bytes, page: int, used_ns: int, done: Callable[[bool], None]
    ) -> None: ...

    def read(self, scope: Scope, pages: Mapping[bytes, int], done: Callable[[int], None]) -> None:
        """Fill these pages of memory in order, and say how many were good before one wasn't."""

    def touch(self, tenant: str, key: bytes, used_ns: int) -> None: ...

    def delete(self, tenant: str, keys: Sequence[bytes]) -> None: ...


class DiskTier:
    """Each tenant's pages that memory evicted, in the same order and under the same TTL.

    A page is on disk from the moment that it is admitted, so the disk's speed changes no hit.
    """

    def __init__(self, store: PageStore, capacity: int, page_size: int) -> None:
        self.store = store
        self.retention: Retention[bytes] = Retention(capacity)
        self.restored = 0  # pages
        self._page_size = page_size
        self._tenants: Mapping[str, TenantPolicy] = {}
        self._unscanned: dict[str, None] = {}
        self._scanning: dict[str, list[Callable[[], None]]] = {}  # with whatever waits for each

    def set_tenants(self, tenants: Mapping[str, TenantPolicy]) -> None:
        self._unscanned |= dict.fromkeys(name for name in tenants if name not in self._tenants)
        self._tenants = tenants
        self._divide()
        self.store.keep_only(tenants)
        self._scan_next()

    def shrink(self, capacity: int) -> None:
        self.retention.capacity = capacity
        self._divide()

    def when_scanned(self, tenant: str, then: Callable[[], None]) -> None:
        """Call `then` once it is known what an earlier run left for the tenant, whose turn comes first."""
        if tenant in self._unscanned:
            self._scan(tenant)
        if tenant in self._scanning and self.store.is_open:
            self._scanning[tenant].append(then)
        else:
            then()

    def admit(self, evicted: Sequence[Kept[Page]], now: float) -> list[Page]:
        """Take what memory evicted, lowest first. Returns the pages to `write`, best first."""
        if not self.store.is_open:
            return []
        pages = {kept.page.key: kept for kept in reversed(evicted) if kept.page.key and kept.expiry > now}
        new = {key for key in pages if key not in self.retention}
        for key, kept in pages.items():
            self.retention.put(key, kept.tenant, kept.rank, kept.expiry)
        for tenant in {kept.tenant for kept in evicted}:
            self._delete(kept for kept in self.retention.trim(tenant) if kept.page not in new)
        for key in pages.keys() - new:
            if written := self.retention.get(key):
                self.store.touch(written.tenant, key, self._used_ns(written, now))
        return [kept.page for key, kept in pages.items() if key in new and key in self.retention]

    def write(self, page: Page, now: float, done: Callable[[], object]) -> None:
        kept = self.retention.get(page.key) if page.key else None
        if kept is None or page.scope is None:
            raise RuntimeError("a page was written that wasn't admitted")

        def finish(is_written: bool) -> None:
            if not is_written:
                self.discard([kept.page])
            done()

        self.store.write(page.scope, kept.page, page.number, self._used_ns(kept, now), finish)

    def read(self, scope: Scope, pages: Mapping[bytes, Page], done: Callable[[bool], None]) -> None:
        def finish(good: int) -> None:
            # Those after a bad page go too: if they are stale, each would spoil one more request.
            self.discard(list(pages)[good:])
            self.restored += good if good == len(pages) else 0
            done(good == len(pages))

        self.store.read(scope, {key: page.number for key, page in pages.items()}, finish)

    def renew(self, key: bytes, rank: Rank, expiry: float) -> bool:
        """Whether the page is on disk."""
        if kept := self.retention.get(key):
            self.retention.put(key, kept.tenant, rank, expiry)
        return kept is not None

    def discard(self, keys: Iterable[bytes]) -> None:
        self._delete([self.retention.take(key) for key in keys if key in self.retention])

    def expire(self, now: float, tenant: str | None) -> None:
        self._delete(self.retention.expire(now, tenant))

    def drop(self, tenant: str) -> None:
        self._delete(self.retention.drop(tenant))

    def _divide(self) -> None:
        requested = {name: self._requested(tenant) for name, tenant in self._tenants.items()}
        self._delete(self.retention.set_allowances(divide(self.retention.capacity, requested)))

    def _requested(self, tenant: TenantPolicy) -> int | None:
        if tenant.cache_tokens == 0:
            return 0
        return None if tenant.disk_tokens is None else tenant.disk_tokens // self._page_size

    def _used_ns(self, kept: Kept[bytes], now: float) -> int:
        """When a page was last used, less its position, so that a later run evicts a chain from its end."""
        used = min(now, kept.expiry - self._tenants[kept.tenant].cache_ttl)
        return int(used * 1e9) + kept.rank[-1]

    def _delete(self, evicted: Iterable[Kept[bytes]]) -> None:
        keys = defaultdict(list)
        for kept in evicted:
            keys[kept.tenant].append(kept.page)
        for tenant in keys:
            self.store.delete(tenant, keys[tenant])

    def _scan_next(self) -> None:
        if self._unscanned and not self._scanning:
            self._scan(next(iter(self._unscanned)))

    def _scan(self, tenant: str) -> None:
        def done() -> None:
            for then in self._scanning.pop(tenant):
                then()
            self._scan_next()

        del self._unscanned[tenant]
        self._scanning[tenant] = []
        self.store.scan(tenant, partial(self._adopt, tenant), done)

    def _adopt(self, tenant: str, found: Mapping[bytes, int]) -> None:
        ttl = self._tenants[tenant].cache_ttl if tenant in self._tenants else 0
        for key, used_ns in found.items():
            if key not in self.retention:
                self.retention.put(key, tenant, (_BEFORE_THIS_RUN, used_ns, 0), used_ns / 1e9 + ttl)
        self._delete(self.retention.trim(tenant))
