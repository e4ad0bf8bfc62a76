"""What the pool deals in: pages, a sequence's claim on them, and the lease that it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from hashlib import sha256

from partywall.core.prefixes import PUBLIC_ROOT, SharedPages, page_keys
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
    keys: set[bytes] = field(default_factory=set, repr=False)  # of the pages whose TTL starts at its end
    prompt: Sequence[int] = field(default=(), repr=False)  # the latest to arrive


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
    shared: int = 0  # how many of its leading pages are a shared prefix's
    matched_with: SharedPages | None = None
    _chain: list[bytes] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.ids = list(self.prompt)

    @property
    def tenant(self) -> TenantPolicy:
        return self.scope.tenant if self.scope else OPERATOR

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.max_tokens

    def key(self, position: int, page_size: int) -> bytes:
        """A private key doesn't depend on where the shared pages end, so it outlasts a new prefix."""
        while (known := len(self._chain)) <= position:
            tokens = self.ids[known * page_size : (known + 1) * page_size]
            self._chain += page_keys(self._chain[-1] if known else PUBLIC_ROOT, tokens, page_size)
        if self.scope is None or position < self.shared:
            return self._chain[position]
        return private_key(self.scope, self._chain[position])

    def rank(self, position: int) -> tuple[int, int, int]:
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
        self.is_restoring = False  # some of its hits are still on their way from disk
        self.is_spoiled = False  # one of them never came, so it must start again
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
