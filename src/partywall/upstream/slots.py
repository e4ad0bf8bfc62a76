"""Isolation for llama.cpp, which has no salts: a slot's cache is reused only by the scope that filled it.

This process can know what a slot holds only while no other writes to it, so each is leased through the store.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.leases import Leases, Tenure

LEASE_TTL = 15.0
RENEW_INTERVAL = 1.0
SETTLE_TIME = 3.0  # llama.cpp looks once a second for clients that have left

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    number: int
    tenure: Tenure
    owner: bytes | None = field(default=None, repr=False)  # a scope's digest; None is unknown
    busy: bool = False
    retiring: bool = False
    last_used: float = 0.0
    _settled_at: float = 0.0
    _in_doubt: bool = False

    @property
    def free(self) -> bool:
        return not self.busy and not self.retiring and self.tenure.held

    def begin(self, digest: bytes) -> bool:
        """Whether this scope may reuse what the slot holds."""
        reuse = self.owner == digest and self.tenure.held
        self.owner, self.last_used = None, time.monotonic()
        self._in_doubt = self.last_used < self._settled_at
        return reuse

    def end(self, digest: bytes, *, processed: bool) -> None:
        if not processed:
            # The request may yet run, even after the next one, and leave its prompt in the slot.
            self._settled_at = time.monotonic() + SETTLE_TIME
        elif not self._in_doubt:
            self.owner = digest

    async def settled(self) -> None:
        await asyncio.sleep(self._settled_at - time.monotonic())


class Slots:
    """This process's even share of one server's slots."""

    def __init__(self, leases: Leases, server: str, total: int) -> None:
        self._leases = leases
        self._prefix = f"slots/{sha256(server.encode()).hexdigest()[:16]}"
        self._total = total
        self._presence: Tenure | None = None
        self._slots: list[Slot] = []
        self.first_lease = asyncio.Event()

    @property
    def leased(self) -> int:
        return sum(slot.tenure.held and not slot.retiring for slot in self._slots)

    @property
    def any_free(self) -> bool:
        return any(slot.free for slot in self._slots)

    def take(self, digest: bytes) -> Slot:
        """The scope's own slot, or else one with no owner, or else the one unused for longest."""
        # Not `free`: a lease may have lapsed since `any_free`, and `begin` allows no reuse then.
        idle = [slot for slot in self._slots if not slot.busy and not slot.retiring]
        slot = min(idle, key=lambda s: (not s.free, s.owner != digest, s.owner is not None, s.last_used))
        slot.busy = True
        return slot

    async def rebalance(self) -> None:
        """Renew the leases, and take or give up slots as gateways come and go."""
        try:
            share = await asyncio.to_thread(self._renew)
            self._slots = [slot for slot in self._slots if slot.tenure.held]
            for position, slot in enumerate(self._slots):
                slot.retiring = position >= share
            if spare := [slot for slot in self._slots if slot.retiring and not slot.busy]:
                self._slots = [slot for slot in self._slots if slot not in spare]
                await asyncio.to_thread(self._leases.release, [slot.tenure for slot in spare])
            if len(self._slots) < share:
                self._slots += await asyncio.to_thread(self._acquire, share - len(self._slots))
            if self._slots:
                self.first_lease.set()
        except StoreUnavailable as error:
            log.warning("can't renew the leases of llama.cpp's slots: %s", error)

    async def release(self) -> None:
        tenures, self._slots = self._tenures(), []
        with suppress(StoreUnavailable):  # they lapse by themselves
            await asyncio.to_thread(self._leases.release, tenures)

    def _tenures(self) -> list[Tenure]:
        return [slot.tenure for slot in self._slots] + ([self._presence] if self._presence else [])

    def _renew(self) -> int:
        """Returns how many slots this process should have."""
        self._leases.renew(self._tenures())
        if self._presence is None or not self._presence.held:
            # Names sort by age, so that a newcomer never takes the last slot of a gateway that is serving.
            name = f"{self._prefix}/gateway/{time.time_ns()}-{secrets.token_hex(4)}"
            self._presence = self._leases.acquire(name)
        gateways = self._leases.held(f"{self._prefix}/gateway/")
        if self._presence is None or self._presence.name not in gateways:
            return 0
        each, left_over = divmod(self._total, len(gateways))
        return each + (gateways.index(self._presence.name) < left_over)

    def _acquire(self, count: int) -> list[Slot]:
        taken = set(self._leases.held(f"{self._prefix}/slot/"))
        slots: list[Slot] = []
        for number in range(self._total):
            name = f"{self._prefix}/slot/{number}"
            if len(slots) < count and name not in taken and (tenure := self._leases.acquire(name)):
                slots.append(Slot(number, tenure))
        return slots
