"""One record for each request that was let in, and totals over them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, case, cast, func, literal_column, select, true

from partywall.tenancy.schema import usage
from partywall.tenancy.store import Store
from partywall.tenancy.times import timestamp

Outcome = Literal["completed", "aborted", "failed"]
Period = Literal["total", "month", "day", "hour"]

_TOKENS = ("prompt_tokens", "cached_tokens", "output_tokens")
_COUNTS = ("requests", *_TOKENS, "aborted", "failed", "cache_write_tokens")
_PERIOD_LENGTH = {"total": 0, "month": len("2026-03"), "day": len("2026-03-31"), "hour": len("2026-03-31T12")}


class UsageRecord(NamedTuple):
    at_ms: int  # when the request ended
    request_id: str
    tenant: str
    key_id: str
    model: str
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    output_tokens: int
    outcome: Outcome
    # Of the prompt's. Last, as programs may read the other columns by their place.
    cache_write_tokens: int = 0


def write_usage(store: Store, records: Sequence[UsageRecord]) -> None:
    """Writing a record twice is harmless, so a batch whose fate is unknown can be sent again."""
    record = store.database.each([tuple(record) for record in records])
    values = [
        cast(record[index].as_string(), usage.c[name].type) for index, name in enumerate(UsageRecord._fields)
    ]
    # Without a WHERE, SQLite reads ON CONFLICT as part of a join.
    insert = store.database.insert(usage).from_select(UsageRecord._fields, select(*values).where(true()))
    with store.database.write() as connection:
        connection.execute(insert.on_conflict_do_nothing())


class UsageReport:
    """The requests that ended from `since` until just before `until`."""

    def __init__(
        self, store: Store, tenant: str | None = None, since: float | None = None, until: float | None = None
    ) -> None:
        self._database = store.database
        self._chosen: list[ColumnElement[bool]] = []
        if tenant is not None:
            self._chosen.append(usage.c.tenant == store.tenant(tenant).name)
        if since is not None:
            self._chosen.append(usage.c.at_ms >= round(since * 1000))
        if until is not None:
            self._chosen.append(usage.c.at_ms < round(until * 1000))

    @staticmethod
    def columns(by: Period | Literal["request"]) -> list[str]:
        if by == "request":
            return ["at", *UsageRecord._fields[1:]]
        return [*([] if by == "total" else [by]), "tenant", "model", *_COUNTS]

    def requests(self) -> Iterator[dict[str, Any]]:
        """Oldest first, in constant memory."""
        query = usage.select().where(*self._chosen).order_by(usage.c.at_ms, usage.c.request_id)
        columns = self.columns("request")
        with self._database.read() as connection:
            for at_ms, *rest in connection.execute(query.execution_options(yield_per=1000)):
                yield dict(zip(columns, [timestamp(at_ms / 1000, "milliseconds"), *rest], strict=True))

    def totals(self, by: Period = "total") -> list[dict[str, Any]]:
        """A row for each period, tenant and model."""
        # The database sums hours or days, which takes only arithmetic; the calendar is applied here.
        step = 3600 if by == "hour" else 86_400
        groups = (
            usage.c.at_ms // literal_column(str(step * 1000), BigInteger),
            usage.c.tenant,
            usage.c.model,
        )
        tokens = [func.sum(usage.c[name]) for name in _TOKENS]
        outcomes = [func.count(case((usage.c.outcome == name, 1))) for name in ("aborted", "failed")]
        sums = [func.count(), *tokens, *outcomes, func.sum(usage.c.cache_write_tokens)]
        query = select(*groups, *sums).where(*self._chosen).group_by(*groups)
        totals: dict[tuple[str, ...], list[int]] = {}
        with self._database.read() as connection:
            for steps, tenant, model, *counts in connection.execute(query):
                period = timestamp(steps * step)[: _PERIOD_LENGTH[by]]
                group = (period, tenant, model) if period else (tenant, model)
                before = totals.get(group, [0] * len(counts))
                totals[group] = [total + int(count) for total, count in zip(before, counts, strict=True)]
        return [
            dict(zip(self.columns(by), [*group, *totals[group]], strict=True)) for group in sorted(totals)
        ]
