"""The contract between serving and whatever runs a model. Every method is called on the event loop."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from partywall.core.admission import Admitted, Capacity
from partywall.core.fields import FieldReport
from partywall.core.jobs import Event, Generation, Pooling, Usage
from partywall.core.prefixes import SharedPrefix
from partywall.core.relay import Bill, MessagePrefix, RelayedChat, RelayedEmbedding, RelayedEvent
from partywall.core.scope import TenantPolicy

PROMISES = {
    "P1": "content",
    "P2": "cache state",
    "P3": "bits",
    "P4": "clean pages",
    "P5": "honest status",
    "P6": "no tax",
    "P7": "no starving",
}


@dataclass(frozen=True, slots=True)
class DiskLoad:
    """A disk tier's state. Sizes are in tokens, and counts run from the server's start."""

    capacity: int  # 0 while another server has the folder
    retained: Mapping[str, int]  # by tenant
    allowances: Mapping[str, int]  # by tenant
    restored: int
    bad_pages: int  # that were missing, changed, cut, swapped or stale
    failed_writes: int


@dataclass(frozen=True, slots=True)
class Load:
    """A backend's state, for the operator only. Sizes are in tokens."""

    running: int = 0
    waiting: int = 0
    pool: int = 0
    pinned: int = 0
    in_use: int = 0
    retained: Mapping[str, int] = field(default_factory=dict)  # by tenant
    allowances: Mapping[str, int] = field(default_factory=dict)  # by tenant
    pauses: int = 0  # since the start
    disk: DiskLoad | None = None


class Backend(Protocol):
    """What all backends have in common."""

    @property
    def capacity(self) -> Capacity:
        """Valid once `start` has returned."""

    @property
    def promises(self) -> frozenset[str]:
        """The keys of PROMISES that hold now."""

    @property
    def ready(self) -> bool: ...

    async def start(self) -> None:
        """Get ready for traffic, or raise SetupError."""

    async def close(self) -> None: ...

    async def erase(self, tenant: str) -> int | None:
        """End the tenant's work and zero its pages. Returns the tokens zeroed, or None if it can't zero."""

    async def load(self) -> Load: ...


@runtime_checkable
class Generator(Backend, Protocol):
    def generate(self, admitted: Admitted[Generation]) -> AsyncGenerator[Event, None]:
        """Refuses at once the fields that it can't honour. Work starts when the first event is asked for.

        Each choice gives its deltas and then its one ending, or raises. Closing the events frees the work.
        """

    async def set_tenants(self, tenants: Sequence[TenantPolicy]) -> None:
        """Learn of every tenant, since allowances are shares of one pool. Called again on each change."""

    async def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        """Make these the shared prefixes, and return when they are warm. Any others are dropped."""

    def shared_tokens(self, prefix: SharedPrefix) -> int:
        """How many of a prefix's tokens its audience really shares: whole pages, or none."""


@runtime_checkable
class Pooler(Backend, Protocol):
    async def pool(self, admitted: Admitted[Pooling]) -> Sequence[NDArray[np.float32]]:
        """Return a finite result for each input, in order, or raise. Cancelling it frees the work."""


class Provider(Backend, Protocol):
    """A service that takes text, and has its own tokenizer and template."""

    def describe(self) -> list[str]:
        """For the operator: how it is isolated, and on what evidence."""


class Relay(Protocol):
    """One conversation, written out for its provider."""

    @property
    def marked_parts(self) -> Sequence[str]:
        """Those of "messages", "tools" and "schema" that got a marker."""

    @property
    def bill(self) -> Bill: ...

    def events(self) -> AsyncGenerator[RelayedEvent, None]:
        """Sends it. Gives deltas and then one end, or raises. Closing the events hangs up."""


class ChatProvider(Provider, Protocol):
    def prepare(self, admitted: Admitted[RelayedChat], fields: FieldReport) -> Relay:
        """Reports the fields that it can't honour. It grows with the input, so any thread may call it."""

    async def set_prefixes(self, prefixes: Sequence[MessagePrefix]) -> None:
        """Make these the only texts that go before a marker."""

    def shared_tokens(self, prefix: MessagePrefix) -> int | None:
        """How many of a prefix's tokens were seen to be shared. None if the provider gave no count."""


class EmbeddingProvider(Provider, Protocol):
    async def embed(
        self, admitted: Admitted[RelayedEmbedding], bill: Bill
    ) -> tuple[Sequence[NDArray[np.float32]], Usage]:
        """Return a finite vector for each text, in order, or raise."""


@runtime_checkable
class Spills(Protocol):
    """A backend that may keep pages on disk."""

    @property
    def has_disk(self) -> bool: ...

    async def erase_disk(self, tenant: str) -> bool:
        """Call it after `erase`. False if files may be left, or pages of memory that wait for the disk."""

    async def fit_disk(self) -> int:
        """Shrink to its share, which is less once other models have come. Returns that, in tokens."""

    def give_up_disk(self) -> None:
        """Before `close`, for a model that won't be back. Its files go, unless a successor has them."""


@runtime_checkable
class Verified(Protocol):
    """A backend whose promises rest on tests of another server."""

    @property
    def verified_at(self) -> float | None:
        """The time of the oldest test that they rest on now."""


@runtime_checkable
class Replicated(Protocol):
    """A backend whose work is done by other servers."""

    def describe_replicas(self) -> list[dict[str, Any]]: ...

    def drain(self, url: str, draining: bool) -> None:
        """A draining replica finishes what it has, and gets nothing new from this process."""

    def retire(self) -> None:
        """Declare no more prefixes to the replicas, which a successor may be using by now."""
