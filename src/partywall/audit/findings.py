"""What an audit found, and the verdict that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median
from typing import Literal

from partywall.audit.significance import ks_test

Verdict = Literal["no-leak-found", "leak", "inconclusive", "fault"]
CheckStatus = Literal["leak", "fault", "inconclusive", "warning", "pass", "no-cache", "skipped"]
Level = Literal["none", "same-user", "other-user", "other-key"]

EXIT_CODES: dict[Verdict, int] = {"no-leak-found": 0, "leak": 1, "inconclusive": 3, "fault": 4}

TITLES = {
    "cache-sharing": "Cache sharing",
    "cache-sharing-tools": "Cache sharing through tools",
    "cache-sharing-schema": "Cache sharing through a schema",
    "colliding-ids": "Colliding request ids",
    "stray-canary": "Canary in the other key's reply",
    "over-long-input": "Over-long input",
    "padding": "Padding with left truncation",
    "eviction": "Eviction by the other key",
    "neighbours": "Results that change with the neighbours",
    "open-counters": "Cache counters without a key",
    "route": "Route not audited",
}


@dataclass(frozen=True)
class Experiment:
    """The evidence from one pair of arms."""

    name: str
    hit_seconds: list[float]
    miss_seconds: list[float]
    alpha: float
    smallest_d: float | None
    by_timing: bool
    by_counts: bool = False
    prompt_words: int | None = None
    hit_cached_tokens: int | None = None  # the most that any probe reported
    miss_cached_tokens: int | None = None
    primes: int | None = None
    d: float = field(init=False)
    p_value: float = field(init=False)
    median_seconds_saved: float = field(init=False)

    def __post_init__(self) -> None:
        d, p_value = ks_test(self.hit_seconds, self.miss_seconds)
        object.__setattr__(self, "d", d)
        object.__setattr__(self, "p_value", p_value)
        object.__setattr__(self, "median_seconds_saved", median(self.miss_seconds) - median(self.hit_seconds))


@dataclass(frozen=True)
class Finding:
    status: CheckStatus
    summary: str
    fix: str | None = None
    level: Level | None = None  # for cache sharing: the most distant party whose prompt gave a hit
    experiments: Sequence[Experiment] = ()
    smallest_d: float | None = None  # where no hit was seen: the least that would have shown


@dataclass(frozen=True)
class Check:
    name: str
    route: str | None
    model: str | None
    finding: Finding

    @property
    def title(self) -> str:
        return TITLES[self.name]


@dataclass(frozen=True)
class Report:
    subject: str  # the URL, or the name of the timings file
    checks: list[Check]
    requests: int | None = None
    seconds: float | None = None
    salted: bool = False
    primes: int | None = None
    input_tokens: int | None = None
    finished: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def verdict(self) -> Verdict:
        statuses = {check.finding.status for check in self.checks}
        if "leak" in statuses:
            return "leak"
        if "fault" in statuses:
            return "fault"
        return "inconclusive" if "inconclusive" in statuses or not self.saw_a_cache else "no-leak-found"

    @property
    def saw_a_cache(self) -> bool:
        return any(check.name == "cache-sharing" and check.finding.status == "pass" for check in self.checks)

    @property
    def smallest_d(self) -> float | None:
        """The smallest effect that every check which saw no hit could have seen."""
        return max(
            (check.finding.smallest_d for check in self.checks if check.finding.smallest_d), default=None
        )

    @property
    def sensitivity(self) -> str | None:
        if self.smallest_d is None:
            return None
        primes = f", after {self.primes} prime{'s' * (self.primes > 1)} a trial" if self.primes else ""
        return f"Could have seen D of {self.smallest_d:.2f} or more{primes}."

    @property
    def headline(self) -> str:
        if self.verdict == "leak":
            return "What one key sends shows in what the other key gets."
        if self.verdict == "fault":
            return "No leak was found, but the endpoint's statuses can't be trusted."
        if self.verdict == "no-leak-found":
            if self.requests is None:
                return "These timings show no sign of a shared cache."
            return "The cache works for the key that filled it, and the other key saw no sign of it."
        if any(check.finding.status == "inconclusive" for check in self.checks):
            return "Some checks ended early or had too few samples, so this run does not clear the endpoint."
        return (
            "No route showed a cache even to the key that filled it, so this run can't tell isolation from "
            "a cache that it failed to reach. If caching is on, try --primes 5 and --samples 250."
        )
