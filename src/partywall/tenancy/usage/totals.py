"""Sums of usage. Whole days and months come from the store's running totals, and only the rest from records.

The database adds up tokens for each price, and money is worked out here, so no sum is ever rounded.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from sqlalchemy import Connection, Select, case, func, select, union_all

from partywall.core.jobs import Usage
from partywall.core.money import Price, plain
from partywall.tenancy.periods import NAME_LENGTHS, Span, period_name, whole_periods
from partywall.tenancy.schema import USAGE_COUNTS, usage, usage_totals

COLUMNS = (*USAGE_COUNTS, "cost", "saved", "unpriced")

_MOST_NAMED = 500
_TOTALS = [func.sum(usage_totals.c[name]) for name in USAGE_COUNTS]


@dataclass(slots=True)
class Sums:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    aborted: int = 0
    failed: int = 0
    cache_write_tokens: int = 0
    cost: Decimal = Decimal()
    saved: Decimal = Decimal()
    unpriced: int = 0  # requests, which `cost` and `saved` leave out
    cacheable_tokens: int = 0  # the prompt tokens of models that generate; an encoder has no cache to hit

    @property
    def is_priced(self) -> bool:
        return self.unpriced < self.requests

    @property
    def hit_rate(self) -> float | None:
        return self.cached_tokens / self.cacheable_tokens if self.cacheable_tokens else None

    def add(self, price: str | None, counts: Sequence[int]) -> None:
        """`counts` are one model's USAGE_COUNTS at one price."""
        requests, prompt, cached, output, aborted, failed, written = map(int, counts)
        self.requests += requests
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.output_tokens += output
        self.aborted += aborted
        self.failed += failed
        self.cache_write_tokens += written
        self.cacheable_tokens += prompt if output or cached else 0
        if price:
            rates, used = Price.parse(price), Usage(prompt, cached, output, written)
            self.cost += rates.cost(used)
            self.saved += rates.saved(used)
        else:
            self.unpriced += requests

    def describe(self) -> dict[str, Any]:
        """Money is text, which JSON carries exactly. With no price there is no cost, not a cost of 0."""
        money = {name: plain(getattr(self, name)) if self.is_priced else None for name in ("cost", "saved")}
        return {name: getattr(self, name) for name in COLUMNS} | money


def few_or_all(tenants: Collection[str]) -> list[str] | None:
    """None for so many that it is quicker to read all than to name them."""
    return list(tenants) if len(tenants) <= _MOST_NAMED else None


def sums_by_model(
    connection: Connection, since: float, until: float, tenants: Collection[str] | None = None
) -> dict[tuple[str, str], Sums]:
    """By tenant and model."""
    sums: defaultdict[tuple[str, str], Sums] = defaultdict(Sums)
    for tenant, model, price, *counts in _rows(connection, since, until, tenants):
        sums[tenant, model].add(price, counts)
    return sums


def sums_by_tenant(
    connection: Connection, since: float, until: float, tenants: Collection[str] | None = None
) -> defaultdict[str, Sums]:
    sums: defaultdict[str, Sums] = defaultdict(Sums)
    for tenant, _, price, *counts in _rows(connection, since, until, tenants):
        sums[tenant].add(price, counts)
    return sums


def timeline(
    connection: Connection, since: float, span: Span, tenant: str | None = None
) -> tuple[defaultdict[str, Sums], Sums]:
    """By the name of each period from `since` on, and over them all. One tenant has no hours."""
    kept: Span = "hour" if tenant is None else "day"
    totals = usage_totals.c
    groups = func.substr(totals.period, 1, NAME_LENGTHS[span]).label("name"), totals.model, totals.price
    query = select(*groups, *_TOTALS).group_by(*groups)
    query = query.where(totals.span == kept, totals.tenant == (tenant or ""))
    sums: defaultdict[str, Sums] = defaultdict(Sums)
    overall = Sums()
    for name, _, price, *counts in connection.execute(query.where(totals.period >= period_name(since, kept))):
        sums[name].add(price, counts)
        overall.add(price, counts)
    return sums, overall


def hours_in_use(connection: Connection) -> Sequence[str]:
    """The names of those that have any record, oldest first."""
    totals = usage_totals.c
    return connection.scalars(
        select(totals.period).where(totals.span == "hour").distinct().order_by("period")
    ).all()


def _rows(
    connection: Connection, since: float, until: float, tenants: Collection[str] | None
) -> Iterator[Any]:
    """One statement, so that all of its parts see the same records."""
    first_day, last_day = whole_periods(since, until, "day")
    first_month, last_month = whole_periods(first_day, last_day, "month")
    parts: list[tuple[Span | None, float, float]] = [
        (None, since, first_day),
        ("day", first_day, first_month),
        ("month", first_month, last_month),
        ("day", last_month, last_day),
        (None, last_day, until),
    ]
    queries = [
        _of_totals(span, start, end) if span else _of_records(start, end)
        for span, start, end in parts
        if start < end
    ]
    if tenants is not None:
        queries = [query.where(query.selected_columns.tenant.in_(tenants)) for query in queries]
    if queries:
        yield from connection.execute(union_all(*queries))


def _of_totals(span: Span, since: float, until: float) -> Select[Any]:
    totals = usage_totals.c
    groups = totals.tenant, totals.model, totals.price
    within = totals.period >= period_name(since, span), totals.period < period_name(until, span)
    return select(*groups, *_TOTALS).where(totals.span == span, *within).group_by(*groups)


def _of_records(since: float, until: float) -> Select[Any]:
    groups = usage.c.tenant, usage.c.model, usage.c.price
    counted = {name: func.count(case((usage.c.outcome == name, 1))) for name in ("aborted", "failed")}
    counted["requests"] = func.count()
    sums = [counted[name] if name in counted else func.sum(usage.c[name]) for name in USAGE_COUNTS]
    within = usage.c.at_ms >= round(since * 1000), usage.c.at_ms < round(until * 1000)
    return select(*groups, *sums).where(*within).group_by(*groups)
