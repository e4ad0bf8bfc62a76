"""Traffic, hit rate, cost and savings over time, as bars that a template can draw."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from partywall.http.admin.console.rendering import money, number, percent
from partywall.http.admin.console.visit import Visit
from partywall.tenancy.periods import Span, period_around, period_name
from partywall.tenancy.usage import Sums

RANGES = {"30d": "30 days", "48h": "48 hours", "7d": "7 days", "90d": "90 days"}

_HEIGHT = 100


@dataclass(frozen=True, slots=True)
class Bar:
    top: float
    height: float
    label: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    overall: str
    highest: str
    bars: Sequence[Bar]


@dataclass(frozen=True, slots=True)
class History:
    chosen: str
    ranges: dict[str, str]
    span: Span
    periods: Sequence[str]
    charts: Sequence[Chart]
    unpriced: int


def history(visit: Visit, tenant: str | None) -> History:
    """Blocks. The store has no hours for one tenant."""
    ranges = {key: name for key, name in RANGES.items() if tenant is None or key.endswith("d")}
    chosen = visit.choice("range", list(ranges))
    span: Span = "hour" if chosen.endswith("h") else "day"
    latest, following = period_around(time.time(), span)
    step = following - latest
    starts = range(latest - step * (int(chosen[:-1]) - 1), latest + 1, step)
    by_period, overall = visit.desk.operations.timeline(tenant, since=starts[0], span=span)
    names = [period_name(start, span) for start in starts]
    sums = [by_period[name] for name in names]

    def chart(title: str, measure: Callable[[Sums], Any], spell: Callable[[Any], str]) -> Chart:
        return _chart(title, [measure(each) for each in sums], measure(overall), spell)

    charts = [
        chart("Requests", lambda each: each.requests, number),
        chart("Hit rate", lambda each: each.hit_rate, percent),
        chart("Cost", lambda each: each.cost if each.is_priced else None, money),
        chart("Saved by the cache", lambda each: each.saved if each.is_priced else None, money),
    ]
    periods = [f"{name.replace('T', ' ')}:00" if span == "hour" else name for name in names]
    return History(chosen, ranges, span, periods, charts, overall.unpriced)


def _chart(
    title: str, values: Sequence[float | Decimal | None], overall: Any, spell: Callable[[Any], str]
) -> Chart:
    heights = [float(value or 0) for value in values]
    high, low = max(0, *heights), min(0, *heights)  # a cache that is written and never read saves less than 0
    scale = _HEIGHT / (high - low) if high > low else 0
    bars = [
        Bar(round((high - max(height, 0)) * scale, 2), round(abs(height) * scale, 2), spell(value))
        for value, height in zip(values, heights, strict=True)
    ]
    highest = max((value for value in values if value is not None), default=None)
    return Chart(title, spell(overall), spell(highest), bars)
