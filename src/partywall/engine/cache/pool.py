"""The page pool: who may read which page, and for how long it is kept. It touches no tensor and no clock."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from math import inf

from partywall.core.partition import Partition, divide, pages_for
from partywall.core.prefixes import SharedPages
from partywall.core.retention import Eviction, Kept, Retention
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.lease import Claim, Lease, NoRoom, Page, Wait
from partywall.engine.cache.pages import Pages
from partywall.engine.cache.tier import DiskTier


class PagePool:
    """Pages are pinned, in use or retained. Each part has its own budget, so none can crowd out another.

    A sequence `arrive`s, takes a `lease`, may `release` it and take another any number of times, and then
    `leave`s. Only the first and the last of these change what is retained, so a pause leaves no trace.
    """

    def __init__(
        self,
        partition: Partition,
        page_size: int,
        eviction: Eviction,
        zero: Callable[[int], None],
        disk: DiskTier | None = None,
    ) -> None:
        self.partition = partition
        self.page_size = page_size
        self.retention: Retention[Page] = Retention(partition.retained, eviction)
        self.pages = Pages(partition.total, zero, is_retained=self.retention.__contains__)
        self.disk = disk
        self.shared = SharedPages([], page_size)
        self._reserved = 0
        self._unreserved: Counter[str] = Counter()  # by tenant: what its leases may yet ask for
        self._coming: Counter[bytes] = Counter()  # keys that leases are computing or restoring
        self._tenants: dict[str, TenantPolicy] = {}
        self._arrivals = count()

    def arrive(self, claim: Claim, now: float) -> None:
        """Hold back the expiry of the claim's hits, since others decide how long it waits for them."""
        visit = claim.visit
        if not visit.claims:
            visit.arrival = next(self._arrivals)
            self.expire(now, claim.tenant.name)
        visit.claims += 1
        if claim.prompt is visit.prompt:
            return
        visit.prompt = claim.prompt
        for position in range(self._match(claim), self._usable(claim)):
            key = claim.key(position, self.page_size)
            if self._renew(key, claim.rank(position), inf):
                visit.keys.add(key)
            elif key not in self.pages.index:
                break

    def lease(self, claim: Claim, tokens: int, *, may_borrow: bool = False) -> Lease | Wait | NoRoom:
        """Reserve the pages for the sequence's first `tokens` tokens.

        To borrow is to take pages that others have reserved and not reached. It leaves them half.
        """
        hits = self._find(claim)
        if isinstance(hits, Wait):
            return hits
        tenant, size = claim.tenant.name, self.page_size
        at_no_cost = sum(page is not None and (page.pinned or page.is_in_use) for page in hits)
        wanted, most = pages_for(tokens, size), pages_for(claim.most_tokens, size)
        # By the most that they may take, so that a tenant's sequences never pause each other.
        own = self.pages.in_use[tenant] + self._unreserved[tenant]
        if own + most - at_no_cost > self.partition.tenant_working:
            return Wait.FOR_OWN_REQUESTS
        needed = wanted - at_no_cost
        must_borrow = needed > self._room
        if must_borrow and not (may_borrow and 2 * needed <= self._room + self._reserved):
            return NoRoom(needed - self._room)

        lease = Lease(claim)
        lease.cached_tokens, lease.published = len(hits) * size, len(hits)
        self._set_aside(lease, reserved=wanted - len(hits) + hits.count(None), unreserved=most - wanted)
        for page in hits:
            lease.pages.append(self.pages.hold(page, leases=1) if page else self._new_page(lease))
        if must_borrow:  # at once, so that a borrower never waits for a lender
            self.extend(lease, tokens)
        on_disk = [position for position, page in enumerate(hits) if page is None]
        missing = range(len(hits), len(claim.ids) // size)
        lease.coming = {claim.key(position, size) for position in (*on_disk, *missing)}
        self._coming.update(lease.coming)
        if on_disk:
            self._restore(lease, on_disk)
        return lease

    def reserve(self, lease: Lease, tokens: int) -> bool:
        """Raise a reservation to `tokens`, if there is room."""
        more = pages_for(tokens, self.page_size) - len(lease.pages) - lease.reserved
        if more > max(0, self._room):
            return False
        if more > 0:
            self._set_aside(lease, reserved=more, unreserved=-more)
        return True

    def reach(self, lease: Lease) -> int:
        """For how many tokens it can have pages now: fewer than it reserved, while some are borrowed."""
        unpinned = self.partition.pinned - len(
            self.pages.pinned
        )  # makes up for a dropped prefix still in use
        unused = max(0, self._room + self._reserved + unpinned)
        return (len(lease.pages) + min(lease.reserved, unused)) * self.page_size

    def extend(self, lease: Lease, tokens: int) -> list[int]:
        """The numbers of the pages for the sequence's first `tokens` tokens."""
        while len(lease.pages) * self.page_size < tokens:
            lease.pages.append(self._new_page(lease))
        return [page.number for page in lease.pages]

    def publish(self, lease: Lease, computed: int) -> None:
        """Index the whole pages among the first `computed` tokens. Call it only after a good step."""
        for position in range(lease.published, computed // self.page_size):
            lease.published += 1
            self._index(lease, position)

    def release(self, lease: Lease) -> None:
        """Give up the pages, and retain none that wasn't retained before."""
        self._no_longer_coming(lease, list(lease.coming))
        self._set_aside(lease, reserved=-lease.reserved, unreserved=-lease.unreserved)
        for page in lease.pages:
            self.pages.hold(page, leases=-1)
        lease.is_released = True

    def leave(self, claim: Claim, lease: Lease | None, now: float) -> None:
        """Retain what an ended sequence has. The TTL starts when the last of its request has ended."""
        visit, tenant = claim.visit, self._tenants.get(claim.tenant.name, claim.tenant)
        visit.claims -= 1
        expiry = inf if visit.claims else now + tenant.cache_ttl
        if not visit.claims:
            for key in visit.keys:
                self._renew(key, (), expiry)
        if lease is None:
            return
        if claim.scope and not claim.scope.single_use and tenant.cache_tokens != 0:
            for position, page in enumerate(lease.pages):
                if page.key and page.scope:
                    self.retention.put(page, tenant.name, claim.rank(position), expiry)
                    visit.keys.add(page.key)
            evicted = self.retention.trim(tenant.name)
            if self.disk:  # a page counts against one allowance, so together they keep the best of all
                self.disk.discard(page.key for page in lease.pages if page.key and page in self.retention)
            self._spill(evicted, now)
        self.release(lease)

    def set_tenants(self, tenants: Iterable[TenantPolicy], now: float) -> None:
        before, self._tenants = self._tenants, {tenant.name: tenant for tenant in tenants}
        for name, tenant in self._tenants.items():
            old = before.get(name, tenant)
            if tenant.cache_ttl < old.cache_ttl or tenant.cache_tokens == 0:  # a promise to forget sooner
                self._discard(self.retention.drop(name))
                if self.disk:
                    self.disk.drop(name)
        if self.disk:
            self.disk.set_tenants(self._tenants)
        requested = {
            name: None if tenant.cache_tokens is None else tenant.cache_tokens // self.page_size
            for name, tenant in self._tenants.items()
        }
        self._spill(self.retention.set_allowances(divide(self.partition.retained, requested)), now)

    def set_prefixes(self, shared: SharedPages) -> None:
        """Unpin the pages that are no longer shared. The operator's sequences then compute the new ones."""
        if len(shared) > self.partition.pinned:
            raise ValueError("the shared prefixes don't fit the pinned part of the pool")
        self.shared = shared
        for page in [page for page in self.pages.pinned if page.key and page.key not in shared]:
            self.pages.unpin(page)

    def expire(self, now: float, tenant: str | None = None) -> None:
        self._discard(self.retention.expire(now, tenant))
        if self.disk:
            self.disk.expire(now, tenant)

    def forget(self, tenant: str) -> None:
        """Destroy what is retained for a tenant, and retain nothing more of what it has running."""
        self._tenants = self._tenants | {tenant: TenantPolicy(tenant, cache_tokens=0)}
        self._discard(self.retention.drop(tenant))
        if self.disk:
            self.disk.retention.drop(
                tenant
            )  # its files go all at once, with any that the tier doesn't know of

    def spill_all(self, now: float) -> None:
        for tenant in self.retention.counts():
            self._spill(self.retention.drop(tenant), now)

    @property
    def _room(self) -> int:
        return self.partition.working - self.pages.total_in_use

    def _usable(self, claim: Claim) -> int:
        """The last token is always computed, since its logits are not kept."""
        return (len(claim.ids) - 1) // self.page_size if claim.reuse else 0

    def _match(self, claim: Claim) -> int:
        """How many of the claim's pages are shared. Prefixes can change while it waits."""
        if claim.scope and claim.matched_with is not self.shared:
            usable = claim.ids[: self._usable(claim) * self.page_size]
            claim.shared = len(self.shared.match(usable, [claim.tenant.name]))
            claim.matched_with = self.shared
        return claim.shared

    def _find(self, claim: Claim) -> list[Page | None] | Wait:
        """The leading pages that are cached, with None for each that is on disk."""
        shared = self._match(claim)
        hits: list[Page | None] = []
        for position in range(self._usable(claim)):
            key, is_shared = claim.key(position, self.page_size), position < shared
            page = self.pages.find(key, None if is_shared else claim.scope)
            on_disk = self.disk is not None and key in self.disk.retention
            # One that only a transfer holds was dropped, and a slow disk must not make a hit of it.
            if page and (page.pinned or page.leases or page in self.retention or on_disk):
                hits.append(page)
            elif is_shared or key in self._coming:
                return Wait.FOR_PAGES_ON_THEIR_WAY
            elif on_disk:
                hits.append(None)
            else:
                break
        return hits

    def _new_page(self, lease: Lease) -> Page:
        if not lease.reserved:
            raise RuntimeError("a sequence outgrew its reservation")
        self._set_aside(lease, reserved=-1)
        return self.pages.allocate(lease.claim.scope)

    def _set_aside(self, lease: Lease, *, reserved: int, unreserved: int = 0) -> None:
        tenant = lease.claim.tenant.name
        lease.reserved += reserved
        self._reserved += reserved
        lease.unreserved += unreserved
        self.pages.charge(tenant, reserved)
        self._unreserved[tenant] += unreserved

    def _index(self, lease: Lease, position: int) -> None:
        claim, page = lease.claim, lease.pages[position]
        key = claim.key(position, self.page_size)
        self._no_longer_coming(lease, {key} & lease.coming)
        if twin := self.pages.find(key, claim.scope):  # the same scope computed it before, to the same bits
            lease.pages[position] = self.pages.hold(twin, leases=1)
            self.pages.hold(page, leases=-1)
        elif claim.scope or key in self.shared:
            self.pages.add_to_index(page, key)

    def _no_longer_coming(self, lease: Lease, keys: Iterable[bytes]) -> None:
        for key in keys:
            lease.coming.remove(key)
            self._coming[key] -= 1
            if not self._coming[key]:
                del self._coming[key]

    def _renew(self, key: bytes, rank: tuple[int, ...], expiry: float) -> bool:
        """Whether the page is retained, in memory or on disk."""
        page = self.pages.index.get(key)
        if page and page in self.retention:
            self.retention.put(page, page.tenant, rank, expiry)
            return True
        return self.disk is not None and self.disk.renew(key, rank, expiry)

    def _discard(self, evicted: Iterable[Kept[Page]]) -> None:
        for kept in evicted:
            self.pages.free_if_unused(kept.page)

    def _spill(self, evicted: Sequence[Kept[Page]], now: float) -> None:
        """A page stays in its tenant's part of the working area until it is written."""
        if self.disk:
            for page in self.disk.admit(evicted, now):
                self.pages.hold(page, transfers=1)
                self.disk.write(page, now, partial(self.pages.hold, page, transfers=-1))
        self._discard(evicted)

    def _restore(self, lease: Lease, positions: Sequence[int]) -> None:
        def finish(is_whole: bool) -> None:
            if not lease.is_released:
                lease.is_restoring, lease.is_spoiled = False, not is_whole
                for position in positions if is_whole else ():
                    self._index(lease, position)
            for page in wanted.values():
                self.pages.hold(page, transfers=-1)

        claim, lease.is_restoring = lease.claim, True
        wanted = {
            claim.key(at, self.page_size): self.pages.hold(lease.pages[at], transfers=1) for at in positions
        }
        if self.disk and claim.scope:
            self.disk.read(claim.scope, wanted, finish)
