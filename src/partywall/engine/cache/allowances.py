"""What each tenant retains, in memory and then on disk, and for how long."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import inf

from partywall.core.partition import divide
from partywall.core.retention import Kept, Rank, Retention
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.lease import Claim, Page
from partywall.engine.cache.pages import Pages
from partywall.engine.cache.tier import DiskTier


class Allowances:
    """A page counts against one of its tenant's two allowances, so together they keep its highest ranks."""

    def __init__(self, pages: Pages, memory: Retention[Page], disk: DiskTier | None, page_size: int) -> None:
        self._pages = pages
        self._memory = memory
        self._disk = disk
        self._page_size = page_size
        self._tenants: dict[str, TenantPolicy] = {}

    def set_tenants(self, tenants: Iterable[TenantPolicy], now: float) -> None:
        before, self._tenants = self._tenants, {tenant.name: tenant for tenant in tenants}
        for name, tenant in self._tenants.items():
            old = before.get(name, tenant)
            if tenant.cache_ttl < old.cache_ttl or tenant.cache_tokens == 0:  # a promise to forget sooner
                self._free(self._memory.drop(name))
                if self._disk:
                    self._disk.drop(name)
        if self._disk:
            self._disk.set_tenants(self._tenants)
        requested = {
            name: None if tenant.cache_tokens is None else tenant.cache_tokens // self._page_size
            for name, tenant in self._tenants.items()
        }
        self._spill(self._memory.set_allowances(divide(self._memory.capacity, requested)), now)

    def hold(self, claim: Claim, position: int) -> bool:
        """Whether this page of the claim is retained. If so, it won't expire before its request has ended."""
        key = claim.key(position, self._page_size)
        if is_retained := self._renew(key, claim.rank(position), inf):
            claim.visit.held.add(key)
        return is_retained

    def keep(self, claim: Claim, pages: Sequence[Page], now: float) -> None:
        """Retain an ended sequence's pages. The TTL starts when the last of its request has ended."""
        visit, tenant = claim.visit, self._tenants.get(claim.tenant.name, claim.tenant)
        expiry = inf if visit.claims else now + tenant.cache_ttl
        if not visit.claims:
            for key in visit.held | visit.offered.keys():
                self._renew(key, (), expiry)
        if not claim.is_to_be_retained or tenant.cache_tokens == 0:
            return
        offered = {}
        for position, page in enumerate(pages):
            # Each of `n` choices has the prompt's pages, and only the best rank counts.
            if page.key and page.scope and (rank := claim.rank(position)) > visit.offered.get(page.key, ()):
                self._memory.put(page, tenant.name, rank, expiry)
                visit.offered[page.key], offered[page.key] = rank, page
        evicted = self._memory.trim(tenant.name)
        if self._disk:
            self._disk.discard(key for key, page in offered.items() if page in self._memory)
        self._spill(evicted, now)

    def expire(self, now: float, tenant: str | None = None) -> None:
        self._free(self._memory.expire(now, tenant))
        if self._disk:
            self._disk.expire(now, tenant)

    def forget(self, tenant: str) -> None:
        """Retain nothing for a tenant, even of what it has running. The caller removes its files."""
        self._tenants = self._tenants | {tenant: TenantPolicy(tenant, cache_tokens=0)}
        self._free(self._memory.drop(tenant))
        if self._disk:
            self._disk.retention.drop(tenant)

    def spill_all(self, now: float) -> None:
        for tenant in self._memory.counts():
            self._spill(self._memory.drop(tenant), now)

    def _renew(self, key: bytes, rank: Rank, expiry: float) -> bool:
        page = self._pages.index.get(key)
        if page and page in self._memory:
            self._memory.put(page, page.tenant, rank, expiry)
            return True
        return self._disk is not None and self._disk.renew(key, rank, expiry)

    def _spill(self, evicted: Sequence[Kept[Page]], now: float) -> None:
        """A page stays in its tenant's part of the working area until it is written."""
        if self._disk:
            for page in self._disk.admit(evicted, now):
                self._pages.hold(page, transfers=1)
                self._disk.write(page, now, partial(self._pages.hold, page, transfers=-1))
        self._free(evicted)

    def _free(self, evicted: Iterable[Kept[Page]]) -> None:
        for kept in evicted:
            self._pages.free_if_unused(kept.page)
