"""What the pool deals in: pages, a sequence's claim on them, and the lease that it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from hashlib import sha256
from typing import NamedTuple

from partywall.core.prefixes import PUBLIC_ROOT, SharedPages, page_keys
from partywall.core.retention import Rank
from partywall.core.scope import Scope, TenantPolicy

OPERATOR = TenantPolicy(name="")
"""Stands in for a tenant while a shared prefix is computed. No real tenant has an empty name."""


@dataclass(eq=False, slots=True)
class Page:
    """It is free once no lease, transfer or allowance has it, unless it is pinned."""

    number: int
    scope: Scope | None = None  # a shared prefix's pages have none
    key: bytes | None = field(default=None, repr=False)  # set while it is in the index
    leases: int = 0
    transfers: int = 0  # reads and writes of the disk that have yet to end
    pinned: bool = False

    @property
    def tenant(self) -> str:
        return (self.scope.tenant if self.scope else OPERATOR).name

    @property
    def is_in_use(self) -> bool:
        """Whether it counts against the working area."""
        return bool(self.leases or self.transfers) and not self.pinned


@dataclass(eq=False, slots=True)
class Visit:
    """One request's use of the cache. Its choices have it in common."""

    arrival: int = 0  # its place among all requests
    claims: int = 0  # that have yet to end
    latest: "Claim | None" = field(default=None, repr=False)  # while they are arriving
    # Keys: of its prompts so far, of the hits that it found retained, and of all that it has left.
    earlier: set[bytes] = field(default_factory=set, repr=False)
    held: set[bytes] = field(default_factory=set, repr=False)
    offered: dict[bytes, Rank] = field(default_factory=dict, repr=False)


class _Keys(NamedTuple):
    public: bytes
    private: bytes


@dataclass(eq=False, slots=True)
class Claim:
    """A sequence, as the pool sees it. Only the operator's, for a shared prefix, has no scope."""

    scope: Scope | None
    prompt: Sequence[int] = field(repr=False)
    max_tokens: int
    reuse: bool = True  # False when every prompt token must be computed, for its logprob
    visit: Visit = field(default_factory=Visit)
    choice: int = 0
    ids: list[int] = field(init=False, repr=False)  # the prompt, then the output so far
    cached_tokens: int | None = None  # as billed: settled once, whatever is computed again
    shared: int = 0  # how many of its leading pages are a shared prefix's
    matched_with: SharedPages | None = None
    _prompt_keys: list[_Keys] = field(default_factory=list, repr=False)
    _output_keys: list[_Keys] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.ids = list(self.prompt)

    @property
    def tenant(self) -> TenantPolicy:
        return self.scope.tenant if self.scope else OPERATOR

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def is_to_be_retained(self) -> bool:
        return self.scope is not None and not self.scope.single_use

    def follow(self, sibling: "Claim") -> None:
        """Use the keys of another choice of the same prompt, so that they are worked out once."""
        self._prompt_keys = sibling._prompt_keys
        self.shared, self.matched_with = sibling.shared, sibling.matched_with

    def key(self, position: int, page_size: int) -> bytes:
        """A private key doesn't depend on where the shared pages end, so it outlasts a new prefix."""
        in_prompt = len(self.prompt) // page_size
        while (known := len(self._prompt_keys) + len(self._output_keys)) <= position:
            parent = (self._output_keys or self._prompt_keys)[-1].public if known else PUBLIC_ROOT
            (public,) = page_keys(parent, self.ids[known * page_size : (known + 1) * page_size], page_size)
            keys = _Keys(public, private_key(self.scope, public) if self.scope else public)
            (self._prompt_keys if known < in_prompt else self._output_keys).append(keys)
        keys = (
            self._prompt_keys[position] if position < in_prompt else self._output_keys[position - in_prompt]
        )
        return keys.public if position < self.shared else keys.private

    def rank(self, position: int) -> Rank:
        """By arrival, since others decide when a sequence ends. A page is useless without those before it."""
        return self.visit.arrival, -self.choice, -position


def private_key(scope: Scope, public_key: bytes) -> bytes:
    return sha256(scope.page_secret + public_key).digest()


class Lease:
    """A running sequence's pages, and the only way to learn their numbers."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.cached_tokens = 0
        self.reserved = 0  # pages set aside for it, and not taken yet
        self.unreserved = 0  # pages that it may ask for beyond those
        self.published = 0
        self.coming: set[bytes] = set()  # keys that it is about to put in the index
        self.reads = 0  # of the disk, that have yet to bring its hits
        self.is_spoiled = False  # one of them failed, so it must start again
        self.is_released = False
        self._pages: list[Page] = []

    @property
    def pages(self) -> list[Page]:
        if self.is_released:
            raise RuntimeError("a lease was used after its release")
        return self._pages


class Wait(Enum):
    FOR_PAGES_ON_THEIR_WAY = auto()
    FOR_OWN_REQUESTS = auto()


@dataclass(frozen=True, slots=True)
class NoRoom:
    """The working area is this many pages short."""

    pages: int
