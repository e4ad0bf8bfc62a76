"""Who may use, read and keep which of vLLM's blocks. It touches no tensor and no clock.

vLLM evicts only blocks that nobody refers to. The ledger holds a reference to each pinned or retained
block, and starts a request only when all of it fits the working area, so vLLM never evicts or preempts.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from partywall.core.errors import SetupError
from partywall.core.partition import Partition, pages_for
from partywall.core.prefixes import PUBLIC_ROOT, SharedPages, page_keys
from partywall.core.retention import Retention
from partywall.core.salt import Demand, Salt
from partywall.vllm_plugin.claims import Block, BlockClaim, BlockPool, declared_pages, readable_keys
from partywall.vllm_plugin.settings import Settings

_VERIFICATION = "bff931ba4fba13bda24bc325"  # the tenant tag of every gateway's checks


class Ledger:
    """For a cache in which one block holds a page of every layer."""

    def __init__(
        self, pool: BlockPool, settings: Settings, *, pages: int, page_size: int, window: int
    ) -> None:
        self._pool = pool
        self._pages = pages
        self._page_size = page_size
        self._window = window
        self._pinned: dict[bytes, Block] = {}
        self._retained: dict[bytes, Block] = {}
        self._retention: Retention[bytes] = Retention(0, settings.eviction)
        self._running: set[BlockClaim] = set()
        self._in_use: Counter[str] = Counter()
        self._demand = Demand(0, 0)
        self._requested: dict[str, int | None] = {}
        self._held_up: set[str] = set()
        self._full = False
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Adopt other prefixes, or raise and change nothing. They are cold until `warming` is done."""
        self._shared, self.partition = self._plan(settings)
        self.settings = settings
        self._divide()
        self._drop_retained(self._retention.resize(self.partition.retained))
        self._let_go([self._pinned.pop(key) for key in list(self._pinned) if key not in self._shared])
        for claim in self._running:
            if not claim.warms:
                still_pinned = [key for key in claim.shared if key in self._pinned]
                self._charge(claim, len(claim.shared) - len(still_pinned))

    @property
    def warm(self) -> bool:
        return len(self._pinned) == len(self._shared)

    def warming(self) -> tuple[list[int], BlockClaim] | None:
        """The prompt and the claim of a request that pins the next cold prefix, if there is one."""
        for prefix in self.settings.prefixes:
            keys = list(page_keys(PUBLIC_ROOT, prefix.ids, self._page_size))
            if keys and keys[-1] not in self._pinned:
                ids = list(prefix.ids[: len(keys) * self._page_size])
                return ids, BlockClaim.own(keys, len(keys))
        return None

    def learn(self, salt: Salt) -> None:
        """Take the tenant's allowance, and what all tenants ask for, from an arriving request."""
        tenant = salt.tenant.hex()
        if (salt.demand, salt.cache_tokens) != (self._demand, self._requested.get(tenant, -1)):
            self._demand = salt.demand
            self._requested[tenant] = salt.cache_tokens
            self._divide()

    def claim(
        self, salt: Salt | None, ids: Sequence[int], max_tokens: int, *, reads_cache: bool
    ) -> BlockClaim:
        """Place a request's barrier. The claim is good until the next `configure`."""
        shared = readable_keys(self._shared, salt, ids) if reads_cache else []
        pages = pages_for(min(len(ids) + max_tokens, self._window), self._page_size)
        return BlockClaim.reading(salt, shared, pages - len(shared))

    def move_barrier(self, claim: BlockClaim, kept: int) -> None:
        """For a started claim that will compute pages which it was meant to read."""
        self._charge(claim, len(claim.shared) - kept)
        claim.move_barrier(kept)

    def next_round(self) -> None:
        """Call before offering the waiting claims to `start`, oldest first."""
        self._held_up.clear()
        self._full = False

    def start(self, claim: BlockClaim, now: float) -> bool:
        """Reserve all that a claim can need, if it may run now. Small claims never starve a large one."""
        if claim in self._running:
            return True
        if not claim.warms:
            if self._full or not self.warm or claim.tenant in self._held_up:
                return False
            if self._in_use[claim.tenant] + claim.pages > self.partition.tenant_working:
                self._held_up.add(claim.tenant)
                return False
        if self.in_use + claim.pages > self.partition.working:
            self._full = True
            return False
        self._running.add(claim)
        self._in_use[claim.tenant] += claim.pages
        self._drop_retained(self._retention.expire(now, claim.tenant))
        return True

    def end(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]], now: float) -> None:
        """Call just before vLLM frees a request's blocks, with its whole pages in order."""
        if claim not in self._running:
            return
        self._running.remove(claim)
        self._in_use -= Counter({claim.tenant: claim.pages})
        if claim.warms:
            self._hold(self._pinned, [(key, block) for key, block in computed if key in self._shared])
        elif claim.salt and claim.salt.ttl:
            self._retain(claim.tenant, computed[len(claim.shared) :], now, claim.salt.ttl)
        self._forget(block for _, block in computed)

    @property
    def in_use(self) -> int:
        return self._in_use.total()

    @property
    def promises(self) -> set[str]:
        return {"P2", "P6"} if self.settings.eviction == "reserved" else {"P6"}

    def sizes(self) -> dict[str, int]:
        """In tokens."""
        pages = {
            "pool": self._pages,
            "pinned": len(self._pinned),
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

    def _plan(self, settings: Settings) -> tuple[SharedPages, Partition]:
        shared = declared_pages(settings.prefixes, self._page_size, self._window)
        pool_tokens = self._pages * self._page_size
        try:
            return shared, Partition.plan(
                pool_tokens=pool_tokens,
                window=self._window,
                pinned=len(shared),
                page_size=self._page_size,
                working_share=settings.working_share,
            )
        except SetupError:  # its advice names a setting of the embedded engine
            raise SetupError(
                f"vLLM's KV pool of {pool_tokens} tokens can't hold the window of {self._window} tokens "
                f"beside {len(shared) * self._page_size} tokens of shared prefixes: give it more memory, "
                "or lower max_model_len"
            ) from None

    def _divide(self) -> None:
        # Verification's allowance never shrinks with the tenants': a replica that can't hit is taken out.
        asked = self._requested.get(_VERIFICATION) or 0
        set_aside = min(asked // self._page_size, self.partition.retained // 2)
        demand = replace(self._demand, set_tokens=max(0, self._demand.set_tokens - asked))
        allowance = {
            size: demand.allowance(size, self.partition.retained - set_aside, self._page_size)
            for size in set(self._requested.values())
        }
        allowances = {
            tenant: set_aside if tenant == _VERIFICATION else allowance[size]
            for tenant, size in self._requested.items()
        }
        self._drop_retained(self._retention.set_allowances(allowances))

    def _charge(self, claim: BlockClaim, pages: int) -> None:
        claim.pages += pages
        self._in_use[claim.tenant] += pages

    def _retain(self, tenant: str, pages: Sequence[tuple[bytes, Block]], now: float, ttl: float) -> None:
        if len(self._retention) + len(pages) > self.partition.retained:
            self._drop_retained(self._retention.expire(now))  # above all, those of tenants that are gone
        keys = [key for key, _ in pages]
        for key in keys:
            if key in self._retention:
                self._retention.take(key)
        self._hold(self._retained, pages)
        self._drop_retained(self._retention.keep(tenant, keys, now + ttl))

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
