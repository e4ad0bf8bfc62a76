"""What both ledgers are made of: vLLM's blocks, the declared pages, and a request's claim on them."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPages, SharedPrefix, barrier, page_keys
from partywall.core.salt import Salt, audience_tag

_NO_TENANT = ""  # the plug-in's own requests, and those without a salt of ours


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
    """One request's place in the cache."""

    salt: Salt | None
    shared: list[bytes] = field(repr=False)  # the keys of its leading pages that are shared
    root: bytes = field(repr=False)  # the parent of its first private page
    pages: int = 0  # what it takes of the working area
    warms: bool = False  # it computes its shared pages, where others only read them

    @classmethod
    def reading(cls, salt: Salt | None, shared: list[bytes], pages: int = 0) -> Self:
        """For a request that came over the network."""
        return cls(salt, shared, barrier(salt.digest if salt else secrets.token_bytes(32), shared), pages)

    @classmethod
    def own(cls, shared: list[bytes], pages: int = 0) -> Self:
        """For a request that the plug-in makes itself."""
        return cls(None, shared, secrets.token_bytes(32), pages, warms=True)

    @property
    def tenant(self) -> str:
        return self.salt.tenant.hex() if self.salt else _NO_TENANT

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


def readable_keys(declared: SharedPages, salt: Salt | None, ids: Sequence[int]) -> list[bytes]:
    """vLLM always computes the page of a prompt's last token, so that one is never shared."""
    return declared.match(ids[:-1], [salt.audience.hex()] if salt and salt.audience else [])
