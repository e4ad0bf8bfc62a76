"""Hours, days, weeks and months, in UTC. Times are Unix time."""

from datetime import UTC, datetime
from typing import Literal

from partywall.tenancy.times import timestamp

Span = Literal["hour", "day", "week", "month"]

DAY = 86_400
NAME_LENGTHS = {"month": len("2026-03"), "day": len("2026-03-31"), "hour": len("2026-03-31T12")}

_SECONDS = {"hour": 3600, "day": DAY, "week": 7 * DAY}
_A_MONDAY = 4 * DAY


def period_around(moment: float, span: Span) -> tuple[int, int]:
    """When it starts, and when the next one does."""
    if span != "month":
        start = int(moment - (moment - _A_MONDAY) % _SECONDS[span])
        return start, start + _SECONDS[span]
    date = datetime.fromtimestamp(moment, UTC)
    years, month = divmod(date.month, 12)
    first = datetime(date.year, date.month, 1, tzinfo=UTC)
    return int(first.timestamp()), int(first.replace(date.year + years, month + 1).timestamp())


def whole_periods(since: float, until: float, span: Span) -> tuple[float, float]:
    """The start of the first and the end of the last that lie between two times. Equal if none does."""
    start, following = period_around(since, span)
    first, last = start if start == since else following, period_around(until, span)[0]
    return (first, last) if first < last else (until, until)


def period_name(moment: float, span: Span) -> str:
    """Names sort as their periods do."""
    return timestamp(moment)[: NAME_LENGTHS[span]]


def period_named(name: str) -> tuple[int, int]:
    span: Span = "hour" if "T" in name else "day" if len(name) == NAME_LENGTHS["day"] else "month"
    start = datetime.fromisoformat(f"{name}-01" if span == "month" else name).replace(tzinfo=UTC)
    return period_around(start.timestamp(), span)
