"""All that a running server keeps about its tenants."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from partywall.config.server import ServerConfig
from partywall.core.errors import RateLimited, Refusal
from partywall.core.jobs import Job
from partywall.core.relay import Relayed
from partywall.core.scope import Narrowing
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.directory import Directory
from partywall.tenancy.health import StoreHealth
from partywall.tenancy.journal import Journal
from partywall.tenancy.kept import open_shelf
from partywall.tenancy.limits import Limiter
from partywall.tenancy.monitor import Observation, Patience, ProbeMonitor
from partywall.tenancy.store import Store
from partywall.tenancy.traffic import Traffic

log = logging.getLogger(__name__)


class Tenancy:
    def __init__(self, config: ServerConfig, store: Store) -> None:
        self.store = store
        self.health = StoreHealth(config.store_grace)
        self.directory = Directory(store, self.health)
        self.journal = Journal(store, self.directory, self.health, self.alert)
        self.limiter = Limiter.of(config.valkey_url, config.tenant_queue)
        self.shelf = open_shelf(config.valkey_url, config.kept_response_bytes)
        self.monitor = ProbeMonitor(config.monitor)
        self.traffic = Traffic()

    @contextmanager
    def watching(self, job: Job | Relayed, narrowing: Narrowing, model: str) -> Iterator[Patience]:
        """Shows a job to the probe monitor: now if it can only be short, or else once it has turned out so.

        Raises if the monitor throttles it.
        """
        verdict = self.monitor.observe(job, narrowing, time.monotonic())
        self._report(verdict, model)
        if verdict.retry_after is not None:
            message = "These requests look like cache probing and are being slowed."
            raise RateLimited(message, retry_after=verdict.retry_after, code="probe_throttled")
        patience = Patience(self.monitor.config.tiny_output)
        is_due, hung_up = verdict.is_deferred, True
        try:
            yield patience
            hung_up = False
        except Refusal:  # which tells its sender nothing of the cache
            is_due = False
            raise
        finally:
            if is_due and patience.was_short(hung_up=hung_up):
                self._report(self.monitor.observe(job, narrowing, time.monotonic(), was_short=True), model)

    def alert(self, alert: AlertRecord) -> None:
        # The end user's id stays out of the log, which erasure can't reach.
        fields = {name: value for name, value in asdict(alert).items() if name not in ("at", "user")}
        log.warning("alert", extra={"fields": fields})
        self.traffic.alerts[alert.tenant or "", alert.model or "", alert.kind] += 1
        self.journal.alert(alert)

    def _report(self, verdict: Observation, model: str) -> None:
        for found in verdict.alerts:
            self.alert(
                AlertRecord(found.pattern, found.summary, found.tenant, found.user, model, found.evidence)
            )
