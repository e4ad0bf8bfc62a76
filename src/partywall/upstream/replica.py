"""One replica's state, and the seats on it."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from partywall.core.queueing import seats_for
from partywall.core.scope import Scope
from partywall.link import EngineReply, Link
from partywall.upstream.dialect import Facts
from partywall.upstream.slots import Slot, Slots

State = Literal["down", "verifying", "serving", "unverified", "leaking"]


class PluginStatus(EngineReply):
    """What partywall's plug-in in a vLLM replica says of itself."""

    salt: str
    promises: frozenset[str]
    page_size: int = Field(gt=0)
    zeroing: str | None = None  # "read back", or why not. The first plug-in didn't look, and doesn't say
    challenge: str | None = Field(default=None, max_length=256)  # None if it takes no declarations
    declared: str | None = None  # the fingerprint of the declaration that it holds
    refusal: str | None = Field(default=None, max_length=512)  # of the declaration that this answers


@dataclass(eq=False)
class Replica:
    url: str
    link: Link
    concurrency: int
    state: State = "down"
    reason: str = "has not answered yet"  # why it isn't serving; follows the URL in a sentence
    facts: Facts | None = None
    slots: Slots | None = None
    plugin: PluginStatus | None = None
    promises: frozenset[str] = frozenset()  # those confirmed
    verified_at: float | None = None
    running: int = 0
    draining: bool = False

    @property
    def usable(self) -> bool:
        return self.state == "serving" and (self.slots is None or self.slots.leased > 0)

    @property
    def serving(self) -> bool:
        return self.usable and not self.draining

    def has_room(self, held: int = 0) -> bool:
        """For a tenant that holds this many seats."""
        if self.slots is None:
            return self.running < seats_for(held, self.concurrency)
        return self.slots.any_free and self.running < seats_for(
            held, min(self.concurrency, self.slots.leased)
        )

    def describe(self) -> dict[str, str | int | bool | list[str]]:
        """For the operator."""
        return {
            "url": self.url,
            "state": self.state,
            "reason": self.reason,
            "draining": self.draining,
            "running": self.running,
            "promises": sorted(self.promises),
        }

    def seat(self, scope: Scope) -> "Seat":
        if self.facts is None:
            raise RuntimeError("a replica that is down has no seats")
        slot = self.slots.take(scope.digest) if self.slots else None
        self.running += 1
        return Seat(self, self.facts, slot)


@dataclass(frozen=True, slots=True, eq=False)
class Seat:
    """The right to run one sequence, or one batch of inputs."""

    replica: Replica
    facts: Facts
    slot: Slot | None = field(repr=False)

    def leave(self) -> None:
        self.replica.running -= 1
        if self.slot:
            self.slot.busy = False
