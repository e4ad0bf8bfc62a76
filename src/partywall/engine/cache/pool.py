"""The page pool: who may read which page, and for how long it is kept. It touches no tensor and no clock."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from partywall.core.partition import Partition, divide, pages_for
from partywall.core.prefixes import PUBLIC_ROOT, SharedPages, barrier, page_keys
from partywall.core.retention import Eviction, Retention
from partywall.core.scope import Scope, TenantPolicy

OPERATOR = TenantPolicy(name="")
"""Stands in for a tenant while a shared prefix is computed. No real tenant has an empty name."""


class Wait(Enum):
    FOR_PAGES_BEING_COMPUTED = auto()
    FOR_OWN_REQUESTS = auto()
    FOR_ROOM = auto()


@dataclass(eq=False, slots=True)
class Page:
    number: int
    owner: bytes | None = None  # a scope's digest, or PUBLIC_ROOT
    key: bytes | None = None  # set while it is in the index
    users: int = 0
    pinned: bool = False


@dataclass(eq=False, slots=True)
class Claim:
    """What a sequence will need. Only the operator's, for a shared prefix, has no scope."""

    scope: Scope | None
    prompt: Sequence[int] = field(repr=False)
    max_tokens: int
    reuse: bool = True  # False when every prompt token must be computed, for its logprob
    # The prompt's keys, kept while the sequence waits: the shared ones first.
    keys: list[bytes] = field(default_factory=list, repr=False)
    shared: int = 0
    keyed_for: SharedPages | None = None

    @property
    def tenant(self) -> TenantPolicy:
        return self.scope.tenant if self.scope else OPERATOR

    @property
    def owner(self) -> bytes:
        return self.scope.digest if self.scope else PUBLIC_ROOT


class Lease:
    """A running sequence's pages, and the only way to learn their numbers."""

    def __init__(self, claim: Claim, hits: list[Page], reserved: int, page_size: int) -> None:
        self.claim = claim
        self.cached_tokens = len(hits) * page_size
        self.reserved = reserved  # promised, and not taken yet
        self.published = len(hits)
        self._pages: list[Page] | None = hits

    @property
    def pages(self) -> list[Page]:
        if self._pages is None:
            raise RuntimeError("a lease was used after its release")
        return self._pages

    def end(self) -> list[Page]:
        pages, self._pages = self.pages, None
        return pages


class PagePool:
    """A page is free, pinned, in use or retained. Each has its own budget, so none can crowd out another."""

    def __init__(
        self, partition: Partition, page_size: int, eviction: Eviction, zero: Callable[[int], None]
    ) -> None:
        self.partition = partition
        self.page_size = page_size
        self.retention: Retention[Page] = Retention(partition.retained, eviction)
        self.in_use: Counter[str] = Counter()  # unpinned pages held or reserved, by tenant
        self.free = [Page(number) for number in reversed(range(partition.total))]
        self.index: dict[bytes, Page] = {}
        self._zero = zero
        self._shared = SharedPages([], page_size)
        self._coming: Counter[bytes] = Counter()  # keys of prompts that running sequences are computing
        self._tenants: dict[str, TenantPolicy] = {}

    @property
    def pinned(self) -> int:
        return sum(page.pinned for page in self.index.values())

    def lease(self, claim: Claim, now: float) -> Lease | Wait:
        """Reserve all that the sequence can need, so that it is never preempted."""
        tenant = claim.tenant.name
        self._free(self.retention.expire(now, tenant))
        hits = self._find(claim)
        if isinstance(hits, Wait):
            return hits

        reserved = pages_for(len(claim.prompt) + claim.max_tokens, self.page_size) - len(hits)
        idle = [page for page in hits if page in self.retention]
        needed = reserved + len(idle)
        if self.in_use[tenant] + needed > self.partition.tenant_working:
            return Wait.FOR_OWN_REQUESTS
        if self.in_use.total() + needed > self.partition.working:
            return Wait.FOR_ROOM

        self.in_use[tenant] += needed
        for page in idle:
            self.retention.take(page)
        for page in hits:
            page.users += 1
        self._coming.update(claim.keys[len(hits) :])
        return Lease(claim, hits, reserved, self.page_size)

    def extend(self, lease: Lease, tokens: int) -> list[int]:
        """The numbers of the pages for the sequence's first `tokens` tokens."""
        while len(lease.pages) * self.page_size < tokens:
            if not lease.reserved:
                raise RuntimeError("a sequence outgrew its reservation")
            lease.reserved -= 1
            page = self.free.pop()
            self._zero(page.number)
            page.owner, page.users = lease.claim.owner, 1
            lease.pages.append(page)
        return [page.number for page in lease.pages]

    def publish(self, lease: Lease, ids: Sequence[int], computed: int) -> None:
        """Index the whole pages among the first `computed` tokens. Call it only after a good step."""
        claim, size = lease.claim, self.page_size
        for position in range(lease.published, computed // size):
            if position < len(claim.keys):
                key = claim.keys[position]
                self._no_longer_coming([key])
            else:
                parent = lease.pages[position - 1].key if position > claim.shared else None
                parent = parent or barrier(claim.owner, claim.keys[: claim.shared])
                (key,) = page_keys(parent, ids[position * size : (position + 1) * size], size)
            lease.published += 1
            page = lease.pages[position]
            if key in self.index:
                lease.pages[position] = self._swap_for_twin(page, self._owned(key, claim.owner), claim)
            elif claim.scope or key in self._shared:
                page.key, self.index[key] = key, page
                if not claim.scope:
                    page.pinned = True
                    self._charge(OPERATOR.name, -1)

    def release(self, lease: Lease, now: float) -> None:
        claim = lease.claim
        self._no_longer_coming(claim.keys[lease.published :])
        self._charge(claim.tenant.name, -lease.reserved)
        idle = []
        for page in lease.end():
            page.users -= 1
            if not page.users and not page.pinned:
                self._charge(OPERATOR.name if page.owner == PUBLIC_ROOT else claim.tenant.name, -1)
                idle.append(page)
        if claim.scope and not claim.scope.single_use:
            kept = [page for page in idle if page.key]
            idle = [page for page in idle if not page.key]
            idle += self.retention.keep(claim.tenant.name, kept, now + claim.tenant.cache_ttl)
        self._free(idle)

    def set_tenants(self, tenants: Iterable[TenantPolicy]) -> None:
        before, self._tenants = self._tenants, {tenant.name: tenant for tenant in tenants}
        for name, tenant in self._tenants.items():
            old = before.get(name, tenant)
            if tenant.cache_ttl < old.cache_ttl or tenant.cache_tokens == 0:  # a promise to forget sooner
                self.erase(name)
        requested = {
            name: None if tenant.cache_tokens is None else tenant.cache_tokens // self.page_size
            for name, tenant in self._tenants.items()
        }
        self._free(self.retention.set_allowances(divide(self.partition.retained, requested)))

    def set_prefixes(self, shared: SharedPages, partition: Partition) -> None:
        """Unpin the pages that are no longer shared. The operator's sequences then compute the new ones."""
        self._shared = shared
        for key, page in list(self.index.items()):
            if page.pinned and key not in shared:
                del self.index[key]
                page.key, page.pinned = None, False
                if page.users:
                    self._charge(OPERATOR.name, 1)
                else:
                    self._free([page])
        # The pinned part only grows: running sequences may still hold pages that it gave up.
        if partition.pinned > self.partition.pinned:
            self.partition = partition
            self.set_tenants(self._tenants.values())
            self._free(self.retention.resize(partition.retained))

    def expire(self, now: float) -> None:
        self._free(self.retention.expire(now))

    def erase(self, tenant: str) -> None:
        """Zero the tenant's retained pages."""
        self._free(self.retention.drop(tenant))

    def _find(self, claim: Claim) -> list[Page] | Wait:
        # The last token is always computed, since its logits are not kept.
        usable = (len(claim.prompt) - 1) // self.page_size if claim.reuse else 0
        if claim.keyed_for is not self._shared:
            self._make_keys(claim, usable)
        hits: list[Page] = []
        for position, key in enumerate(claim.keys[:usable]):
            is_shared = position < claim.shared
            if key not in self.index:
                return Wait.FOR_PAGES_BEING_COMPUTED if is_shared or key in self._coming else hits
            hits.append(self._owned(key, PUBLIC_ROOT if is_shared else claim.owner))
        return hits

    def _make_keys(self, claim: Claim, usable: int) -> None:
        size, shared, parent = self.page_size, [], PUBLIC_ROOT
        if claim.scope:
            shared = self._shared.match(claim.prompt[: usable * size], [claim.tenant.name])
            parent = barrier(claim.owner, shared)
        claim.keys = [*shared, *page_keys(parent, claim.prompt[len(shared) * size :], size)]
        claim.shared, claim.keyed_for = len(shared), self._shared

    def _owned(self, key: bytes, owner: bytes) -> Page:
        """Keys already descend from the owner. This check stands even if that ever breaks."""
        page = self.index[key]
        if page.owner != owner:
            raise RuntimeError("a cache key led to a page of another scope")
        return page

    def _swap_for_twin(self, page: Page, twin: Page, claim: Claim) -> Page:
        """The same scope computed this page before, to the same bits. Keeping one keeps its chain whole."""
        if twin in self.retention:
            self.retention.take(twin)
        else:
            self._charge(claim.tenant.name, -1)
        twin.users += 1
        self._free([page])
        return twin

    def _free(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if page.key:
                del self.index[page.key]
            page.owner, page.key, page.users = None, None, 0
            self._zero(page.number)  # now, so that nothing outlives its TTL; `extend` zeroes again
            self.free.append(page)

    def _charge(self, tenant: str, pages: int) -> None:
        self.in_use[tenant] += pages
        if not self.in_use[tenant]:
            del self.in_use[tenant]

    def _no_longer_coming(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._coming[key] -= 1
            if not self._coming[key]:
                del self._coming[key]
