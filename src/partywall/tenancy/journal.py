"""All that a running server writes to the store, gathered on the event loop and written off it."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from partywall.core.waiting import wait_at_most
from partywall.tenancy.alerts import AlertRecord, write_alerts
from partywall.tenancy.budgets import Ledger
from partywall.tenancy.clock import latest_time, note_time
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.directory import Directory
from partywall.tenancy.health import StoreHealth
from partywall.tenancy.leases import Leases, Tenure
from partywall.tenancy.periods import period_around
from partywall.tenancy.store import SERVER_LEASE, Store
from partywall.tenancy.usage import UsageRecord, write_usage

log = logging.getLogger(__name__)

FLUSH_INTERVAL = 0.25
HEARTBEAT_INTERVAL = 2.0
SERVER_TTL = 15.0
MAX_BATCH = 20_000


class Journal:
    """What can't be written is kept and tried again. StoreHealth bounds it, by refusing new requests."""

    def __init__(
        self,
        store: Store,
        directory: Directory,
        health: StoreHealth,
        raise_alert: Callable[[AlertRecord], None],
    ) -> None:
        self._store = store
        self._directory = directory
        self._health = health
        self._raise_alert = raise_alert
        self._usage: list[UsageRecord] = []
        self._alerts: list[AlertRecord] = []
        self._used_keys: set[str] = set()
        self._quiet_until: dict[str, float] = {}  # by the name of a budget's alert
        self._last_heartbeat = -math.inf
        self._flushing = asyncio.Lock()
        self._due = asyncio.Event()
        self.server = f"{SERVER_LEASE}{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        self.ledger = Ledger(self.server, self._due.set)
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
        await self._store.in_thread(self._beat)

    async def run(self) -> None:
        while True:
            await wait_at_most(self._due, FLUSH_INTERVAL)
            self._due.clear()
            await self.flush()

    async def flush(self) -> None:
        """A thread can't be cancelled, so neither is the flush that has to learn what it wrote."""
        await asyncio.shield(self._flush())

    async def close(self) -> None:
        self._last_heartbeat = -math.inf if self._tenures else math.inf
        await self.flush()
        for record in self._usage:  # the log is the last place left for them
            log.error("usage not stored", extra={"fields": record._asdict()})
        if self._tenures:
            with suppress(StoreUnavailable):
                await self._store.in_thread(self._leases.release, self._tenures)

    async def _flush(self) -> None:
        async with self._flushing:
            beat = time.monotonic() - self._last_heartbeat >= HEARTBEAT_INTERVAL
            if not (beat or self._usage or self._alerts or self.ledger.has_work):
                return
            with self._health.attempt("write"):
                await self._post()
                if alerts := self._alerts[:]:
                    await self._store.in_thread(write_alerts, self._store, alerts)
                    del self._alerts[: len(alerts)]
                if beat:
                    self._used_keys |= self._directory.take_used_keys()
                    await self._store.in_thread(self._beat)

    async def _post(self) -> None:
        """The ledger goes with the last of the records, since it gives back what they reserved."""
        while len(self._usage) > MAX_BATCH:
            await self._store.in_thread(self._write_usage, self._usage[:MAX_BATCH])
            del self._usage[:MAX_BATCH]
        if not (self._usage or self.ledger.has_work):
            return
        records = self._usage[:]
        with self.ledger.posting() as posting:
            await self._store.in_thread(posting.write, self._store.database, records)
            del self._usage[: len(records)]
        for name, alert in posting.alerts.items():
            if await self._is_first_today(name):
                self._raise_alert(alert)

    async def _is_first_today(self, name: str) -> bool:
        """Among all servers."""
        now = time.time()
        if now < self._quiet_until.get(name, 0):
            return False
        _, midnight = period_around(now, "day")
        tenure = await self._store.in_thread(Leases(self._store, midnight - now).acquire, name)
        self._quiet_until[name] = midnight
        return tenure is not None

    def _write_usage(self, records: Sequence[UsageRecord]) -> None:
        with self._store.database.write() as connection:
            write_usage(self._store.database, connection, records)

    def _beat(self) -> None:
        self._leases.renew(self._tenures)
        with self._store.database.write() as connection:
            self._directory.clock.advance_to(latest_time(connection, 0))
            note_time(connection, self._directory.clock.now())
        if self._used_keys:
            self._store.note_uses(self._used_keys)
            self._used_keys.clear()
        self._last_heartbeat = time.monotonic()
