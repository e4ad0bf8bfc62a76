"""The page pool: what a sequence may read, and room for the rest. It touches no tensor and no clock."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from partywall.core.partition import Partition, pages_for
from partywall.core.prefixes import SharedPages
from partywall.core.retention import Eviction, Retention
from partywall.engine.cache.allowances import Allowances
from partywall.engine.cache.lease import Claim, Lease, NoRoom, Page, Wait
from partywall.engine.cache.pages import Pages
from partywall.engine.cache.tier import DiskTier

_PAGES_IN_A_READ = 16  # the disk fills these while the next are being zeroed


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
        self.allowances = Allowances(self.pages, self.retention, disk, page_size)
        self.shared = SharedPages([], page_size)
        self._reserved = 0
        self._unreserved: Counter[str] = Counter()  # by tenant: what its leases may yet ask for
        self._coming: Counter[bytes] = Counter()  # keys that leases are computing or restoring
        self._arrivals = count()

    def arrive(self, claim: Claim, now: float) -> None:
        """Hold back the expiry of the claim's hits, since others decide how long it waits for them."""
        visit, size = claim.visit, self.page_size
        previous, visit.latest = visit.latest, claim
        visit.claims += 1
        if previous is None:
            visit.arrival = next(self._arrivals)
            self.allowances.expire(now, claim.tenant.name)
        elif previous.prompt is claim.prompt:
            claim.follow(previous)
            claim.cached_tokens = self._usable(claim) * size
            return
        else:
            visit.earlier.update(previous.key(at, size) for at in range(len(previous.prompt) // size))

        hits = self._match(claim)
        while hits < self._usable(claim):
            if not (self.allowances.hold(claim, hits) or self._will_be_there(claim, hits)):
                break
            hits += 1
        if previous:  # others decide whether it starts while the prompts before it still have their pages
            claim.cached_tokens = hits * size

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
        on_disk = [position for position, page in enumerate(hits) if page is None]
        missing = range(len(hits), len(claim.ids) // size)
        lease.coming = {claim.key(position, size) for position in (*on_disk, *missing)}
        self._coming.update(lease.coming)
        for start in range(0, len(hits), _PAGES_IN_A_READ):
            batch = hits[start : start + _PAGES_IN_A_READ]
            lease.pages.extend(
                self.pages.hold(page, leases=1) if page else self._new_page(lease) for page in batch
            )
            self._restore(lease, [position for position, page in enumerate(batch, start) if page is None])
        if must_borrow:  # at once, so that a borrower never waits for a lender
            self.extend(lease, tokens)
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
        # A dropped prefix that is still in use counts as work, and has left as much room where it was pinned.
        unpinned = self.partition.pinned - len(self.pages.pinned)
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
        claim.visit.claims -= 1
        claim.visit.latest = None
        self.allowances.keep(claim, lease.pages if lease else (), now)
        if lease:
            self.release(lease)

    def set_prefixes(self, shared: SharedPages) -> None:
        """Unpin the pages that are no longer shared. The operator's sequences then compute the new ones."""
        if len(shared) > self.partition.pinned:
            raise ValueError("the shared prefixes don't fit the pinned part of the pool")
        self.shared = shared
        for page in [page for page in self.pages.pinned if page.key and page.key not in shared]:
            self.pages.unpin(page)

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

    def _will_be_there(self, claim: Claim, position: int) -> bool:
        """Whether an earlier prompt of its request, or a running sequence, has this page too."""
        key = claim.key(position, self.page_size)
        page = self.pages.index.get(key)
        return key in claim.visit.earlier or (page is not None and page.leases > 0)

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

    def _restore(self, lease: Lease, positions: Sequence[int]) -> None:
        claim = lease.claim
        if not (positions and self.disk and claim.scope):
            return
        wanted = {
            claim.key(at, self.page_size): self.pages.hold(lease.pages[at], transfers=1) for at in positions
        }

        def finish(is_whole: bool) -> None:
            lease.reads -= 1
            lease.is_spoiled |= not is_whole
            for position in positions if is_whole and not lease.is_released else ():
                self._index(lease, position)
            for page in wanted.values():
                self.pages.hold(page, transfers=-1)

        lease.reads += 1
        self.disk.read(claim.scope, wanted, finish)
