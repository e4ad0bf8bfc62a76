"""Who may use, read and keep which of vLLM's blocks. It touches no tensor and no clock.

vLLM evicts only blocks that nobody refers to. The ledger holds a reference to each pinned or retained
block, and a request starts only when all of it fits the working area, so vLLM never runs out of blocks.

A claim arrives, is looked up, starts and ends. It may be paused, and is then looked up and started again.
"""

from collections.abc import Iterable, Sequence

from partywall.core.errors import SetupError
from partywall.core.partition import Partition, pages_for
from partywall.core.prefixes import PUBLIC_ROOT, SharedPrefix, page_keys
from partywall.vllm_plugin.allowances import Allowances
from partywall.vllm_plugin.claims import (
    Block,
    BlockClaim,
    BlockPool,
    Room,
    check_fit,
    declared_pages,
    pinned_room,
)
from partywall.vllm_plugin.settings import Settings


class Ledger:
    """For a cache in which one block holds a page of every layer."""

    def __init__(
        self, pool: BlockPool, settings: Settings, *, pages: int, page_size: int, window: int
    ) -> None:
        self._pool = pool
        self._pages = pages
        self._page_size = page_size
        self._window = window
        self._eviction = settings.eviction
        self.partition = self._plan(settings)
        self._allowances = Allowances(self.partition.retained, settings.eviction, page_size)
        self._pinned: dict[bytes, Block] = {}
        self._dropped: set[bytes] = set()  # pinned pages that are no longer declared, and still read
        self._retained: dict[bytes, Block] = {}
        self._claims: set[BlockClaim] = set()
        self._running: set[BlockClaim] = set()
        self._reserved = 0
        self.set_prefixes(settings.prefixes)

    def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        """Adopt other prefixes, or raise and change nothing. They are cold until `warming` is done."""
        shared = declared_pages(prefixes, self._page_size, self._window)
        check_fit(len(shared), self.partition.pinned, self._page_size)
        self.prefixes, self._shared = prefixes, shared
        self._dropped = {key for key in self._pinned if key not in shared}
        self._release_dropped()
        for claim in self._claims:
            if claim.begun and claim.readable_keys(shared) != claim.shared:
                claim.outdated = True
            if claim not in self._running:
                self._place(claim)

    @property
    def warm(self) -> bool:
        return len(self._pinned) - len(self._dropped) == len(self._shared)

    def warming(self) -> BlockClaim | None:
        """The claim of a request that pins the next cold prefix, if there is one."""
        for prefix in self.prefixes:
            keys = list(page_keys(PUBLIC_ROOT, prefix.ids, self._page_size))
            if keys and keys[-1] not in self._pinned:
                unused = max(0, self.partition.pinned - len(self._pinned))
                ids = prefix.ids[: len(keys) * self._page_size]
                return BlockClaim.own(ids, keys, pages=max(0, len(keys) - unused))
        return None

    @property
    def room(self) -> Room:
        working = self.partition.working
        return Room(total=working, free=working - self.in_use, per_tenant=self.partition.tenant_working)

    @property
    def in_use(self) -> int:
        """Dropped pages that overfill the pinned room count too, so that they take no tenant's allowance."""
        return self._reserved + max(0, len(self._pinned) - self.partition.pinned)

    def arrive(self, claim: BlockClaim) -> None:
        self._claims.add(claim)
        self._place(claim)
        self._drop_retained(self._allowances.arrive(claim))

    def look_up(self, claim: BlockClaim) -> None:
        """Call just before vLLM looks for the claim's cached blocks."""
        self._drop_retained(self._allowances.expire_for(claim))

    def start(self, claim: BlockClaim) -> None:
        """Reserve all that the claim can need."""
        claim.begun = True
        self._running.add(claim)
        self._reserved += claim.pages

    def move_barrier(self, claim: BlockClaim, kept: int) -> None:
        """For a claim that will compute pages which it was meant to read."""
        more = len(claim.shared) - kept
        claim.move_barrier(kept)
        claim.pages += more
        if claim in self._running:
            self._reserved += more

    def pause(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]]) -> None:
        """Like `end`, but others cause it, so nothing that the tenant retains may change."""
        self._stop(claim, computed)
        if not claim.warms:
            self._place(claim)

    def owes_pages(self, claim: BlockClaim) -> bool:
        """Whether the claim would leave pages if it ended now, but for a pause."""
        return claim.begun and claim.keeps and claim not in self._running and not claim.replays

    def end(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]], now: float) -> None:
        """Call just before vLLM frees a request's blocks, with its whole pages in order."""
        if claim.warms:
            self._hold(self._pinned, [(key, block) for key, block in computed if key in self._shared])
        elif claim.keeps:
            private = computed[len(claim.shared) :]
            self._hold(self._retained, private)
            self._drop_retained(self._allowances.keep(claim.tenant, [key for key, _ in private], now))
        self._stop(claim, computed)
        if claim in self._claims:
            self._claims.remove(claim)
            self._allowances.leave(claim)

    @property
    def promises(self) -> set[str]:
        return {"P2", "P6"} if self._eviction == "reserved" else {"P6"}

    def sizes(self) -> dict[str, int]:
        """In tokens."""
        pages = {
            "pool": self._pages,
            "pinned": len(self._pinned),
            "pinned_room": self.partition.pinned,
            "in_use": self.in_use,
            "retained": len(self._retained),
        }
        return {name: count * self._page_size for name, count in pages.items()}

    def describe(self) -> str:
        parts = self.partition
        pinned, working, retained = (
            n * self._page_size for n in (parts.pinned, parts.working, parts.retained)
        )
        return f"the pool has {pinned} tokens pinned, {working} for work and {retained} for allowances"

    def _plan(self, settings: Settings) -> Partition:
        declared = declared_pages(settings.prefixes, self._page_size, self._window)
        pinned = pinned_room(settings, len(declared), self._page_size)
        pool_tokens = self._pages * self._page_size
        try:
            return Partition.plan(
                pool_tokens=pool_tokens,
                window=self._window,
                pinned=pinned,
                page_size=self._page_size,
                working_share=settings.working_share,
            )
        except SetupError:  # its advice names a setting of the embedded engine
            raise SetupError(
                f"vLLM's KV pool of {pool_tokens} tokens can't hold the window of {self._window} tokens "
                f"beside {pinned * self._page_size} tokens for shared prefixes: give it more memory, "
                "or lower max_model_len or pinned_tokens"
            ) from None

    def _place(self, claim: BlockClaim) -> None:
        claim.place_barrier(claim.readable_keys(self._shared))
        tokens = min(len(claim.prompt) + claim.max_tokens, self._window)
        claim.pages = pages_for(tokens, self._page_size) - len(claim.shared)

    def _stop(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]]) -> None:
        if claim in self._running:
            self._running.remove(claim)
            self._reserved -= claim.pages
        self._release_dropped()
        self._forget(block for _, block in computed)

    def _release_dropped(self) -> None:
        if self._dropped:
            unread = self._dropped.difference(*(claim.shared for claim in self._running))
            self._dropped -= unread
            self._let_go([self._pinned.pop(key) for key in unread])

    def _hold(self, held: dict[bytes, Block], pages: Iterable[tuple[bytes, Block]]) -> None:
        # Two requests can each compute a copy of a page. The first is kept.
        new = {key: block for key, block in pages if key not in held}
        self._pool.touch(list(new.values()))
        held.update(new)

    def _drop_retained(self, keys: Iterable[bytes]) -> None:
        self._let_go([self._retained.pop(key) for key in keys])

    def _let_go(self, blocks: Sequence[Block]) -> None:
        self._forget(blocks)
        self._pool.free_blocks(blocks)

    def _forget(self, blocks: Iterable[Block]) -> None:
        """Unlist the blocks that are losing their last reference.

        vLLM would go on serving hits from a free block until it reused it, which shows others' traffic.
        """
        self._pool.evict_blocks({block.block_id for block in blocks if block.ref_cnt == 1})
