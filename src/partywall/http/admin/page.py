"""The read-only admin page: one document, with no script and no outside asset."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from partywall.core.backend import PROMISES
from partywall.serving.snapshot import Snapshot
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.times import timestamp

MAX_TENANTS = 2000
MAX_ALERTS = 50

CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


@dataclass(slots=True)
class _Row:
    tenant: Tenant
    queued: int
    served: Counter[str] = field(default_factory=Counter)  # the fields of Served, over all models
    refusals: Counter[str] = field(default_factory=Counter)
    alerts: int = 0
    retained: int = 0
    allowance: int = 0

    @property
    def requests(self) -> int:
        return self.served["completed"] + self.served["aborted"] + self.served["failed"]


def render_page(state: Snapshot, alerts: list[dict[str, Any]] | None) -> str:
    """`alerts` is None if the store can't be read."""
    rows = _rows(state)
    return _template().render(
        state=state,
        rows=rows[:MAX_TENANTS],
        total=sum((row.served for row in rows), Counter[str]()),
        alerts=alerts,
        max_alerts=MAX_ALERTS,
        promises=PROMISES,
        since=timestamp(state.since),
        now=timestamp(time.time()),
    )


def _rows(state: Snapshot) -> list[_Row]:
    """Tenants with alerts first, then the busiest."""
    rows = {tenant.name: _Row(tenant, state.queued.get(tenant.name, 0)) for tenant in state.tenants}
    for (name, _), served in state.served.items():
        if name in rows:
            rows[name].served.update(asdict(served))
    for (name, code), count in state.refusals.items():
        if name in rows:
            rows[name].refusals[code] = count
    for (name, _, _), count in state.alerts.items():
        if name in rows:
            rows[name].alerts += count
    for name, row in rows.items():
        for model in state.models.values():
            row.retained += model.load.retained.get(name, 0)
            row.allowance += model.load.allowances.get(name, 0)
    return sorted(rows.values(), key=lambda row: (not row.alerts, -row.requests, row.tenant.name))


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    environment.filters["when"] = lambda stamp: stamp.replace("T", " ").removesuffix("Z")
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
