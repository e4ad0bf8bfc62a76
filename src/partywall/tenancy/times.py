"""Times and durations as operators write them. A time with no zone is UTC."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

from partywall.core.errors import InvalidRequest

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"([0-9]{1,8}(?:\.[0-9]+)?)([smhdw]?)")


def timestamp(seconds: float, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def parse_duration(text: str, name: str) -> float:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        raise InvalidRequest(f"{name} must be a duration such as 90s, 10m, 12h or 30d", param=name)
    return float(match[1]) * _UNITS[match[2]]


def spell_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds and not seconds % _UNITS[unit]), "s")
    return f"{seconds / _UNITS[unit]:.15g}{unit}"


def parse_time(text: str, name: str, *, ahead: bool = False) -> float:
    """A month, a date, a time, or a duration that counts back from now (or `ahead`)."""
    text = text.strip()
    if text[-1:].isalpha() and _DURATION.fullmatch(text.lower()):
        return time.time() + parse_duration(text, name) * (1 if ahead else -1)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    raise InvalidRequest(
        f"{name} must look like 2026-03, 2026-03-31 or 2026-03-31T12:00Z, or be a duration such as 30d",
        param=name,
    )


def parse_period(since: str | None, until: str | None) -> tuple[float | None, float | None]:
    start = None if since is None else parse_time(since, "since")
    end = None if until is None else parse_time(until, "until")
    if start is not None and end is not None and start >= end:
        raise InvalidRequest("until must be later than since, and is itself not included", param="until")
    return start, end
