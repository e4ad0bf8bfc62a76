"""Where sealed records lie, and how one process keeps them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from partywall.tenancy.tenants import Tenant

RECORD_BYTES = 512  # what a record takes beside its own bytes


def size_of(record: bytes) -> int:
    return len(record) + RECORD_BYTES


class Shelf(Protocol):
    """A record goes when its TTL ends, or when its tenant's newer ones need the allowance.

    The TTL is the shorter of the tenant's then and now. Any call may raise Unavailable.
    """

    async def put(self, tenant: Tenant, records: Mapping[str, bytes]) -> bool:
        """Keep all of them under new names, or none if they are larger than the allowance."""

    async def get(self, tenant: Tenant, name: str) -> bytes | None: ...

    async def remove(self, tenant: Tenant, names: Sequence[str]) -> bool:
        """Returns whether any was there."""

    async def expire(self, tenant: Tenant) -> None:
        """Apply a TTL that has been lowered now, and not at the tenant's next request."""

    async def clear(self, tenant: str) -> None: ...

    async def close(self) -> None: ...


@dataclass(slots=True)
class _Record:
    data: bytes = field(repr=False)
    kept_at: float
    expiry: asyncio.TimerHandle


class _Records:
    """One tenant's, oldest first."""

    def __init__(self) -> None:
        self.by_name: OrderedDict[str, _Record] = OrderedDict()
        self.size = 0

    def add(self, name: str, data: bytes, ttl: float) -> None:
        expiry = asyncio.get_running_loop().call_later(ttl, self.drop, name)
        self.by_name[name] = _Record(data, time.monotonic(), expiry)
        self.size += size_of(data)

    def drop(self, name: str) -> bool:
        if record := self.by_name.pop(name, None):
            record.expiry.cancel()
            self.size -= size_of(record.data)
        return record is not None

    def trim(self, size: int, ttl: float) -> None:
        while self.by_name:
            name, oldest = next(iter(self.by_name.items()))
            if self.size <= size and time.monotonic() - oldest.kept_at < ttl:
                return
            self.drop(name)


class LocalShelf:
    def __init__(self, allowance: int) -> None:
        self._allowance = allowance
        self._tenants: dict[str, _Records] = {}

    async def put(self, tenant: Tenant, records: Mapping[str, bytes]) -> bool:
        needed = sum(map(size_of, records.values()))
        if needed > self._allowance:
            return False
        own = self._trimmed(tenant, room=needed)
        for name, data in records.items():
            own.add(name, data, tenant.settings.response_ttl)
        return True

    async def get(self, tenant: Tenant, name: str) -> bytes | None:
        record = self._trimmed(tenant).by_name.get(name)
        return record.data if record else None

    async def remove(self, tenant: Tenant, names: Sequence[str]) -> bool:
        own = self._trimmed(tenant)
        return sum(map(own.drop, names)) > 0

    async def expire(self, tenant: Tenant) -> None:
        self._trimmed(tenant)

    async def clear(self, tenant: str) -> None:
        if own := self._tenants.pop(tenant, None):
            own.trim(size=0, ttl=0)

    async def close(self) -> None:
        for tenant in list(self._tenants):
            await self.clear(tenant)

    def _trimmed(self, tenant: Tenant, room: int = 0) -> _Records:
        own = self._tenants.setdefault(tenant.name, _Records())
        own.trim(self._allowance - room, tenant.settings.response_ttl)
        return own
