"""What the monitor says about a job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Pattern = Literal["moving_point", "sweep", "salt_cycling"]

_SUMMARIES: dict[Pattern, str] = {
    "moving_point": "{probes} near-duplicates of about {prompt_tokens} tokens in {seconds} s, each differing "
    "from the last in about {differing_tokens} at most, at a point that moves",
    "sweep": "{probes} candidates in {seconds} s, of about {differing_tokens} tokens at most, "
    "in a fixed prompt of about {prompt_tokens}",
    "salt_cycling": "{salts} repeats of a prompt of {prompt_tokens} tokens in {seconds} s, with new salts",
}


@dataclass(frozen=True, slots=True)
class Alert:
    tenant: str
    user: str | None  # printable and short; None if no one named end user sent most of the run
    pattern: Pattern
    evidence: Mapping[str, int]  # probes, salts, seconds, prompt_tokens and differing_tokens

    @property
    def summary(self) -> str:
        return _SUMMARIES[self.pattern].format_map(self.evidence)


@dataclass(frozen=True, slots=True)
class Observation:
    alerts: tuple[Alert, ...] = ()
    retry_after: float | None = None  # set when the job is throttled: refuse it for this many seconds
    is_deferred: bool = False  # the job may be long, and is to be shown again if it turns out short
