"""What each server says of its models, for the commands, which can reach it only through the store.

A report holds no prefix's text. Those of a server that has stopped stay until another starts.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from partywall.tenancy.leases import Leases
from partywall.tenancy.schema import model_reports
from partywall.tenancy.store import SERVER_LEASE, Store

_POLL_INTERVAL = 0.1


class PrefixReport(BaseModel):
    model_config = ConfigDict(frozen=True)

    revision: int  # 0 for one of the config file's
    role: str | None
    audience: list[str] | None  # only of the config file's: the store has the others'
    tokens: int
    shared: int | None  # None if a provider could not be sent it
    problem: str | None  # why it is not in effect


class ModelReport(BaseModel):
    """A key that a later release adds is passed over."""

    model_config = ConfigDict(frozen=True)

    task: str
    settings: dict[str, Any]  # those of its config that decide how a request is rendered
    config_file: str | None
    window: int
    room: int = 0  # in tokens
    taken_by_file: dict[str, int] = {}  # tokens, by a short hash of each page that the file declares
    prefixes: dict[str, PrefixReport] = {}
    prefix_revision: int = 0  # the backend has followed every addition and removal up to this one
    unconfirmed_replicas: list[str] = []  # but for these, which may still have older prefixes
    spaces: dict[str, int] = {}  # the tokens that `cache_tokens` and `disk_tokens` divide, where they do
    has_disk: bool = False
    is_priced: bool = False


@dataclass(frozen=True, slots=True)
class Reports:
    """By server, and then by model."""

    running: dict[str, dict[str, ModelReport]]  # a server of the first release has none
    stopped: dict[str, dict[str, ModelReport]]

    @property
    def latest(self) -> dict[str, dict[str, ModelReport]]:
        return self.running if any(self.running.values()) else self.stopped

    def of(self, model: str) -> dict[str, ModelReport]:
        """By running server."""
        return {server: models[model] for server, models in self.running.items() if model in models}


def write_report(store: Store, server: str, model: str, report: ModelReport) -> None:
    insert = store.database.insert(model_reports).values(
        server=server, model=model, report=report.model_dump()
    )
    with store.database.write() as connection:
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=["server", "model"], set_={"report": insert.excluded.report}
            )
        )


def withdraw_report(store: Store, server: str, model: str) -> None:
    ours = (model_reports.c.server == server, model_reports.c.model == model)
    with store.database.write() as connection:
        connection.execute(model_reports.delete().where(*ours))


def forget_stopped(store: Store) -> None:
    stopped = [SERVER_LEASE + server for server in read_reports(store).stopped]
    with store.database.write() as connection:
        connection.execute(model_reports.delete().where(model_reports.c.server.in_(stopped)))


def read_reports(store: Store) -> Reports:
    # Leases last: a server takes its lease before it reports, so a new one is never taken for stopped.
    with store.database.read() as connection:
        rows = connection.execute(model_reports.select().order_by("server", "model")).all()
    leases = Leases(store, ttl=0).held(SERVER_LEASE)
    reports = Reports({lease.removeprefix(SERVER_LEASE): {} for lease in leases}, {})
    for row in rows:
        server = row.server.removeprefix(SERVER_LEASE)
        group = reports.running if server in reports.running else reports.stopped
        group.setdefault(server, {})[row.model] = ModelReport.model_validate(row.report)
    return reports


def await_reports(store: Store, is_current: Callable[[str, ModelReport], bool], wait: float) -> Reports:
    """Blocks for up to `wait` seconds, until every running server's report of each model is current."""
    deadline = time.monotonic() + wait
    while True:
        reports = read_reports(store)
        each = (pair for models in reports.running.values() for pair in models.items())
        if all(is_current(model, report) for model, report in each) or time.monotonic() >= deadline:
            return reports
        time.sleep(_POLL_INTERVAL)
