"""The reduced mode, for a cache of several groups, such as a hybrid's attention pages and recurrent states.

There vLLM takes and frees blocks in the middle of a request, by rules of its own for each group. So private
blocks are left to its one LRU, which gives up P2, and this ledger only places barriers and pins prefixes.

A recurrent state exists only where a step ended. A prefix is therefore warmed one page at a time, and after
each, whatever vLLM needs to resume at that page's end is pinned.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from partywall.core.errors import SetupError
from partywall.core.prefixes import PUBLIC_ROOT, SharedPrefix, page_keys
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

WARMING_ATTEMPTS = 3  # a busy pool may reuse a state before it is pinned
_FILLER = 0  # vLLM keeps the state before a prompt's last token, so the warm-up needs one more


@dataclass(frozen=True, slots=True)
class Geometry:
    page_size: int  # the tokens after which every group's block ends
    key_size: int  # vLLM wants a key for each run of this many tokens; it divides the page
    blocks: int  # in the pool
    page_blocks: int  # the most that one page takes, over all groups
    request_blocks: int  # the most that one request takes


class ReducedLedger:
    """Has the methods of `Ledger` that the scheduler calls."""

    def __init__(self, pool: BlockPool, settings: Settings, geometry: Geometry, *, window: int) -> None:
        self._pool = pool
        self._geometry = geometry
        self._window = window
        self._page_keys = geometry.page_size // geometry.key_size
        self._pinned: dict[bytes, list[Block]] = {}  # by a page's last key: what it adds to those before it
        self._room = pinned_room(settings, len(self._pages_of(settings.prefixes)), geometry.page_size)
        pinned = self._room * geometry.page_blocks
        if pinned + geometry.request_blocks > geometry.blocks:
            raise SetupError(
                f"vLLM's KV pool of {geometry.blocks} blocks can't hold the {geometry.request_blocks} of one "
                f"window beside {pinned} for shared prefixes: give it more memory, "
                "or lower max_model_len or pinned_tokens"
            )
        self.set_prefixes(settings.prefixes)

    def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        """Adopt other prefixes, or raise and change nothing. They are cold until `warming` is done."""
        shared = declared_pages(prefixes, self._geometry.key_size, self._window)
        pages = self._pages_of(prefixes)
        check_fit(len(pages), self._room, self._geometry.page_size)
        self.prefixes, self._shared, self._pages = prefixes, shared, pages
        self._failures: Counter[bytes] = Counter()
        for key in [key for key in self._pinned if key not in pages]:
            self._pool.free_blocks(self._pinned.pop(key))

    @property
    def warm(self) -> bool:
        """True too once a page has proved impossible to pin, so that requests are served without it."""
        return len(self._pinned) == len(self._pages) or WARMING_ATTEMPTS in self._failures.values()

    def warming(self) -> BlockClaim | None:
        """The claim of a request that pins the next cold page, if there is one."""
        if self.warm:
            return None
        ids, end = next(page for key, page in self._pages.items() if key not in self._pinned)
        keys = list(page_keys(PUBLIC_ROOT, ids[:end], self._geometry.key_size))
        return BlockClaim.own([*ids[:end], _FILLER], keys)

    @property
    def room(self) -> Room:
        """Claims take no pages here, so each fits until vLLM says otherwise."""
        return Room(total=1, free=1, per_tenant=1)

    def arrive(self, claim: BlockClaim) -> None:
        """There are no allowances to learn."""

    def look_up(self, claim: BlockClaim) -> None:
        """Place a request's barrier, at the end of the last pinned page that it may read."""
        if not claim.warms:
            keys = claim.readable_keys(self._shared)
            while keys and keys[-1] not in self._pinned:
                keys.pop()
            claim.place_barrier(keys)

    def start(self, claim: BlockClaim) -> None:
        """There is no working area to reserve."""

    def move_barrier(self, claim: BlockClaim, kept: int) -> None:
        claim.move_barrier(kept)

    def pause(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]]) -> None:
        """Its blocks go to vLLM's LRU."""

    def end(self, claim: BlockClaim, computed: Sequence[tuple[bytes, Block]], now: float) -> None:
        """For a warm-up, `computed` has the blocks of a hit on its last page, or none if that would miss."""
        if not claim.warms or (key := claim.shared[-1]) not in self._pages:
            return
        earlier = claim.shared[self._page_keys - 1 : -1 : self._page_keys]
        if not computed or not all(page in self._pinned for page in earlier):
            self._failures[key] += 1
            return
        held = {block.block_id for page in earlier for block in self._pinned[page]}
        self._pinned[key] = [block for _, block in computed if block.block_id not in held]
        self._pool.touch(self._pinned[key])

    @property
    def promises(self) -> set[str]:
        return set() if WARMING_ATTEMPTS in self._failures.values() else {"P6"}

    def sizes(self) -> dict[str, int]:
        """In tokens. The pool's is a bound from above, reached if every block held a page."""
        pages = {"pool": self._geometry.blocks, "pinned": len(self._pinned), "pinned_room": self._room}
        return {name: count * self._geometry.page_size for name, count in pages.items()}

    def describe(self) -> str:
        pinned = self._room * self._geometry.page_blocks
        return (
            "this model's cache has several groups, so the reduced mode runs, without P2 and P4. "
            f"Prefixes take at most {pinned} of its {self._geometry.blocks} blocks"
        )

    def _pages_of(self, prefixes: Sequence[SharedPrefix]) -> dict[bytes, tuple[tuple[int, ...], int]]:
        """For the last key of each page, parents first: its prefix, and where in that the page ends."""
        pages = {}
        for prefix in prefixes:
            ids = prefix.ids[: self._window - 2]  # the warm-up adds a token, and samples one
            for count, key in enumerate(page_keys(PUBLIC_ROOT, ids, self._geometry.key_size), start=1):
                if count % self._page_keys == 0:
                    pages[key] = (prefix.ids, count * self._geometry.key_size)
        return pages
