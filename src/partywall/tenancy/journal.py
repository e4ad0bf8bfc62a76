"""All that a running server writes to the store, gathered on the event loop and written off it."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from contextlib import suppress

from partywall.tenancy.alerts import AlertRecord, write_alerts
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.directory import Directory
from partywall.tenancy.health import StoreHealth
from partywall.tenancy.leases import Leases, Tenure
from partywall.tenancy.store import SERVER_LEASE, Store
from partywall.tenancy.usage import UsageRecord, write_usage

log = logging.getLogger(__name__)

FLUSH_INTERVAL = 0.25
HEARTBEAT_INTERVAL = 2.0
SERVER_TTL = 15.0
MAX_BATCH = 20_000


class Journal:
    """What can't be written is kept and tried again. StoreHealth bounds it, by refusing new requests."""

    def __init__(self, store: Store, directory: Directory, health: StoreHealth) -> None:
        self._store = store
        self._directory = directory
        self._health = health
        self._usage: list[UsageRecord] = []
        self._alerts: list[AlertRecord] = []
        self._used_keys: set[str] = set()
        self._last_heartbeat = -math.inf
        self._flushing = asyncio.Lock()
        self.server = f"{SERVER_LEASE}{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        self._leases = Leases(store, SERVER_TTL)
        self._tenures: list[Tenure] = []

    @property
    def unwritten(self) -> int:
        return len(self._usage)

    def record(self, record: UsageRecord) -> None:
        self._usage.append(record)

    def alert(self, alert: AlertRecord) -> None:
        self._alerts.append(alert)

    async def start(self) -> None:
        """Say that this server is running, so that an erasure waits for it."""
        if tenure := await self._store.in_thread(self._leases.acquire, self.server):
            self._tenures.append(tenure)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_INTERVAL)
            await asyncio.shield(self.flush())

    async def flush(self) -> None:
        async with self._flushing:
            beat = time.monotonic() - self._last_heartbeat >= HEARTBEAT_INTERVAL
            if not (beat or self._usage or self._alerts):
                return
            with self._health.attempt("write"):
                for _ in range(0, len(self._usage), MAX_BATCH):
                    records = self._usage[:MAX_BATCH]
                    await self._store.in_thread(write_usage, self._store, records)
                    del self._usage[: len(records)]
                if alerts := self._alerts[:]:
                    await self._store.in_thread(write_alerts, self._store, alerts)
                    del self._alerts[: len(alerts)]
                if beat:
                    self._used_keys |= self._directory.take_used_keys()
                    await self._store.in_thread(self._beat)

    async def close(self) -> None:
        self._last_heartbeat = -math.inf if self._tenures else math.inf
        await self.flush()
        for record in self._usage:  # the log is the last place left for them
            log.error("usage not stored", extra={"fields": record._asdict()})
        if self._tenures:
            with suppress(StoreUnavailable):
                await self._store.in_thread(self._leases.release, self._tenures)

    def _beat(self) -> None:
        self._leases.renew(self._tenures)
        if self._used_keys:
            self._store.note_uses(self._used_keys)
            self._used_keys.clear()
        self._last_heartbeat = time.monotonic()
