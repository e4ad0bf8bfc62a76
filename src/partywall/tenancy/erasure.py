"""Erasing a tenant, and a receipt that claims only what running servers have confirmed."""

import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field

from sqlalchemy import select

from partywall.config.models import ModelConfig
from partywall.tenancy.leases import Leases
from partywall.tenancy.reports import read_reports
from partywall.tenancy.schema import alerts, audit_log, erasures, prefixes, tenants
from partywall.tenancy.store import SERVER_LEASE, Store

DEFAULT_WAIT = 20.0

_SEALED = (
    "they are sealed under a key that went with its secret, and are deleted when a server next starts there"
)


@dataclass(frozen=True, slots=True)
class ServerReport:
    requests_ended: int
    zeroed: dict[str, int | None]  # tokens by model; None where the backend can't zero
    prefixes_dropped: dict[str, int]  # by model
    config_entries: list[str]
    disk: dict[str, bool] = field(default_factory=dict)  # by model: whether its files are gone


@dataclass(frozen=True, slots=True)
class Receipt:
    tenant: str
    confirmed: bool  # by every server that was running
    erased: list[str]
    unreachable: list[str]
    kept: list[str]
    config_entries: list[str]

    @property
    def headline(self) -> str:
        return f"Tenant {self.tenant} is erased." + (
            "" if self.confirmed else " Not every server has confirmed."
        )

    @property
    def sections(self) -> dict[str, list[str]]:
        return {
            "Erased": self.erased,
            "Only made unreachable": self.unreachable,
            "Kept": self.kept,
            "To do in the config file": self.config_entries,
        }


def erase(store: Store, name: str, models: Sequence[ModelConfig], wait: float = DEFAULT_WAIT) -> Receipt:
    """Blocks for up to `wait` seconds. For a tenant already erased, it gives the receipt as of now."""
    if store.tenant(name).status != "erased":
        store.erase(name)
    store.finish_erasures()
    deadline = time.monotonic() + wait
    while True:
        reports = _reports(store, name)
        running = Leases(store, ttl=0).held(SERVER_LEASE)
        if all(reports.get(server, True) for server in running) or time.monotonic() >= deadline:
            return _receipt(store, name, _reports(store, name), models)
        time.sleep(0.1)


def confirm(store: Store, tenant: str, server: str, report: ServerReport) -> None:
    members = asdict(report)
    values = {"disk": members.pop("disk"), "report": members}
    insert = store.database.insert(erasures).values(tenant=tenant, server=server, **values)
    with store.database.write() as connection:
        connection.execute(alerts.delete().where(alerts.c.tenant == tenant))  # any raised since the erasure
        connection.execute(insert.on_conflict_do_update(index_elements=["tenant", "server"], set_=values))


def config_entries(models: Sequence[ModelConfig], tenant: str, erased: Collection[str]) -> list[str]:
    """What the operator must still do to the config file."""
    entries = []
    for model in models:
        for index, prefix in enumerate(model.shared_prefixes):
            if prefix.audience == "all" or tenant not in prefix.audience:
                continue
            entry = f"shared_prefixes[{index}] of model {model.name}"
            if any(name not in erased for name in prefix.audience):
                entries.append(f"remove {tenant} from the audience of {entry}")
            else:
                entries.append(
                    f"delete {entry}" + (f", and its file {prefix.file.absolute()}" if prefix.file else "")
                )
    return entries


def _reports(store: Store, tenant: str) -> dict[str, ServerReport | None]:
    query = erasures.select().where(erasures.c.tenant == tenant).order_by("server")
    with store.database.read() as connection:
        return {
            row.server: row.report and ServerReport(**row.report, disk=row.disk or {})
            for row in connection.execute(query)
        }


def _prefixes_of(store: Store, tenant: str) -> tuple[list[str], list[str]]:
    """The stored prefixes that went with it, and those whose audience it left. Only the log remembers."""
    erasing = audit_log.c.action.in_(["tenant.erase", "prefix.erase"])
    query = select(audit_log.c.detail).where(audit_log.c.tenant == tenant, erasing)
    with store.database.read() as connection:
        details = connection.scalars(query).all()
    return (
        [name for detail in details for name in detail.get("prefixes_removed", ())],
        [name for detail in details for name in detail.get("audiences_left", ())],
    )


def _receipt(
    store: Store, name: str, reports: dict[str, ServerReport | None], models: Sequence[ModelConfig]
) -> Receipt:
    erased = [f"keys revoked: {len(store.keys(name))}", "its settings and its alerts"]
    unreachable = []
    kept = ["its name, which can't be used again", "its usage records and its lines of the audit log"]
    removed, left = _prefixes_of(store, name)
    destroyed = {"its secret": tenants}
    if removed:
        destroyed[f"the text of the shared prefixes left with no audience ({', '.join(removed)})"] = prefixes
    if left:
        erased.append(f"its place in the audience of shared prefixes ({', '.join(left)})")
    for what, table in destroyed.items():
        if store.database.scrub(table):
            erased.append(f"{what}, overwritten in the store's files")
            kept.append(f"{what}, in any backup made before now")
        elif store.database.is_sqlite:
            kept.append(
                f"{what}, in backups, and in the write-ahead log of a busy store: erase again to clear that"
            )
        else:
            erased.append(f"{what}, removed from the store")
            kept.append(
                f"{what}, in PostgreSQL's dead rows, write-ahead log and backups, until they are recycled"
            )

    entries = config_entries(
        models, name, {tenant.name for tenant in store.tenants() if tenant.status == "erased"}
    )
    for lease, report in reports.items():
        server = f"server {lease.removeprefix(SERVER_LEASE)}"
        if report is None:
            unreachable.append(
                f"{server}: its cached pages and kept responses; the server has not confirmed zeroing them"
            )
            continue
        entries += report.config_entries
        erased.append(f"{server}: requests ended: {report.requests_ended}")
        erased.append(f"{server}: any responses that it kept")
        for model, tokens in report.zeroed.items():
            what = "its cached pages"
            if dropped := report.prefixes_dropped.get(model):
                what += f" and the shared prefixes left with no audience ({dropped})"
            if tokens is None:
                unreachable.append(
                    f"{server}, model {model}: {what}, which the upstream holds until it evicts them"
                )
            else:
                erased.append(f"{server}, model {model}: zeroed {what}; {tokens} tokens were its own")
        for model, is_gone in report.disk.items():
            if is_gone:
                erased.append(f"{server}, model {model}: destroyed its pages on disk")
            else:
                unreachable += [
                    f"{server}, model {model}: its pages on disk, which may still be there: {_SEALED}",
                    f"{server}, model {model}: any pages in memory that wait for that disk, until it answers",
                ]
    if not models and not any(reports.values()):
        entries.append("any shared prefix for this tenant; the file was not read, so run this with --config")
    if not reports:
        unreachable.append(
            "anything that an upstream still caches or Valkey still keeps; "
            "no server was running, so nothing was zeroed"
        )
    stopped = [
        each
        for server, models in read_reports(store).stopped.items()
        if not reports.get(SERVER_LEASE + server)
        for each in models.values()
    ]
    if not reports or any(each.has_disk for each in stopped):
        unreachable.append(f"any pages in the disk cache of a server that was not running: {_SEALED}")
    return Receipt(name, all(reports.values()), erased, unreachable, kept, list(dict.fromkeys(entries)))
