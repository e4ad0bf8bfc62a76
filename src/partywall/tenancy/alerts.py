"""Alerts as they are kept: the probe monitor's about tenants, and the backends' about models."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from partywall.tenancy.database import as_dict
from partywall.tenancy.schema import alerts
from partywall.tenancy.store import Store
from partywall.tenancy.times import timestamp

KEEP_DAYS = 90


@dataclass(frozen=True, slots=True)
class AlertRecord:
    kind: str
    message: str
    tenant: str | None = None
    user: str | None = None  # a client's own text
    model: str | None = None
    evidence: Mapping[str, int] = field(default_factory=dict)
    at: float = field(default_factory=time.time)


def write_alerts(store: Store, records: Sequence[AlertRecord]) -> None:
    with store.database.write() as connection:
        connection.execute(alerts.delete().where(alerts.c.at < time.time() - KEEP_DAYS * 86_400))
        connection.execute(alerts.insert(), [asdict(record) for record in records])


def read_alerts(
    store: Store, tenant: str | None = None, since: float | None = None, limit: int = 1000
) -> list[dict[str, Any]]:
    """The latest alerts, oldest first."""
    query = alerts.select().order_by(alerts.c.at.desc(), alerts.c.id.desc()).limit(limit)
    if tenant is not None:
        query = query.where(alerts.c.tenant == store.tenant(tenant).name)
    if since is not None:
        query = query.where(alerts.c.at >= since)
    with store.database.read() as connection:
        rows = connection.execute(query).all()
    return [{**as_dict(row), "at": timestamp(row.at)} for row in reversed(rows)]
