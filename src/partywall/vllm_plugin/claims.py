"""What both ledgers are made of: vLLM's blocks, the declared pages, and a request's claim on them."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from partywall.core.errors import SetupError
from partywall.core.partition import pages_for
from partywall.core.prefixes import SharedPages, SharedPrefix, barrier, page_keys
from partywall.core.salt import Salt, audience_tag
from partywall.vllm_plugin.settings import Settings

PLUGIN = "(plug-in)"  # stands for a tenant in the plug-in's own requests
_NO_TENANT = ""  # and in those without a salt of ours


class Block(Protocol):
    block_id: int
    ref_cnt: int


class BlockPool(Protocol):
    """The part of vLLM's block pool that the ledgers use."""

    def touch(self, blocks: Sequence[Block]) -> None: ...

    def free_blocks(self, ordered_blocks: Iterable[Block]) -> None: ...

    def evict_blocks(self, block_ids: set[int]) -> None: ...


@dataclass(eq=False, slots=True)
class BlockClaim:
    """One request's place in the cache. A ledger places its barrier."""

    salt: Salt | None
    prompt: Sequence[int] = field(repr=False)
    max_tokens: int = 1
    reads_cache: bool = True
    arrived: float = 0.0
    shared: list[bytes] = field(default_factory=list, repr=False)  # the keys of its leading shared pages
    root: bytes = field(default=b"", repr=False)  # the parent of its first private page
    pages: int = 0  # what it takes of the working area
    warms: bool = False  # it computes its shared pages, where others only read them
    begun: bool = False  # it has run, though it may be paused now
    outdated: bool = False  # the prefixes changed under it, so no later request would find its pages
    replays: bool = False  # it ended while paused, and runs once more to leave its pages

    @classmethod
    def own(cls, prompt: Sequence[int], shared: list[bytes], pages: int = 0) -> Self:
        """For a request that the plug-in makes itself."""
        return cls(None, prompt, shared=shared, root=secrets.token_bytes(32), pages=pages, warms=True)

    @property
    def tenant(self) -> str:
        if self.warms:
            return PLUGIN
        return self.salt.tenant.hex() if self.salt else _NO_TENANT

    @property
    def keeps(self) -> bool:
        """Whether its private pages outlive it."""
        return bool(self.salt and self.salt.ttl) and not self.outdated

    def readable_keys(self, declared: SharedPages) -> list[bytes]:
        """vLLM always computes the page of a prompt's last token, so that one is never shared."""
        names = [self.salt.audience.hex()] if self.salt and self.salt.audience else []
        return declared.match(self.prompt[:-1], names) if self.reads_cache else []

    def place_barrier(self, shared: list[bytes]) -> None:
        self.shared = shared
        self.root = barrier(self.salt.digest if self.salt else secrets.token_bytes(32), shared)

    def next_keys(self, known: Sequence[bytes], ids: Sequence[int], page_size: int) -> list[bytes]:
        """The keys of the whole pages of `ids` after the `known` ones."""
        shared = self.shared[len(known) :]
        start = len(known) + len(shared)
        parent = self.root if start == len(self.shared) else known[-1]
        return [*shared, *page_keys(parent, ids[start * page_size :], page_size)]

    def move_barrier(self, kept: int) -> None:
        """Make all but the first `kept` shared pages private."""
        self.shared = self.shared[:kept]
        self.root = barrier(self.root, self.shared)


@dataclass(frozen=True, slots=True)
class Room:
    """The working area, in pages."""

    total: int
    free: int
    per_tenant: int


def declared_pages(prefixes: Sequence[SharedPrefix], page_size: int, window: int) -> SharedPages:
    """Audiences become tags, since a salt holds no name."""
    if any(len(prefix.ids) >= window for prefix in prefixes):
        raise SetupError(f"a shared prefix fills the window of {window} tokens: raise max_model_len")
    tagged = [
        replace(
            prefix, audience=prefix.audience and frozenset(audience_tag(n).hex() for n in prefix.audience)
        )
        for prefix in prefixes
    ]
    return SharedPages(tagged, page_size)


def pinned_room(settings: Settings, declared: int, page_size: int) -> int:
    """The pages that are set aside for good, where the prefixes at start-up take `declared`."""
    if settings.pinned_tokens is None:
        return declared + settings.spare_pages
    return pages_for(settings.pinned_tokens, page_size)


def check_fit(pages: int, room: int, page_size: int) -> None:
    if pages > room:
        raise SetupError(
            f"the shared prefixes take {pages * page_size} tokens in pages of {page_size}, and the replica "
            f"has room for {room * page_size}: remove one, or raise pinned_tokens and restart the replica"
        )
