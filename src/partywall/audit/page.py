"""A report as one self-contained HTML page."""

import math
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median

from jinja2 import Environment, PackageLoader, StrictUndefined

from partywall.audit.findings import Check, Experiment, Finding, Report

BINS = 30
PLOT_WIDTH = 300
ARM_HEIGHT = 46

CAPTIONS = {
    "same-user": "Control: key B repeats itself",
    "same-user-whole-prompt": "Control: key B repeats a whole prompt",
    "other-key": "Key B guesses key A's prompt",
    "other-key-whole-prompt": "Key B sends key A's whole prompt",
    "other-user": "Another user of key B",
    "other-user-whole-prompt": "Another user of key B, whole prompt",
    "saved-timings": "Saved timings",
}
LEVELS = {
    "none": "no one",
    "same-user": "the same user only",
    "other-user": "other users of the same key",
    "other-key": "the other key",
}


@dataclass(frozen=True)
class Histogram:
    hits: list[tuple[float, float]]  # the x and the height of each bar
    misses: list[tuple[float, float]]
    ticks: list[tuple[float, str]]


def histogram(experiment: Experiment, finding: Finding) -> Histogram:
    """All the experiments of a finding share one time axis. Its last bin takes the slowest 2% as well."""
    times = sorted(time for each in finding.experiments for time in each.hit_seconds + each.miss_seconds)
    slowest = max(times[int(0.98 * (len(times) - 1))], 1e-3)
    magnitude = 10 ** math.floor(math.log10(slowest / 5))
    step = next(m * magnitude for m in (1, 2, 5, 10, 20) if 5 * m * magnitude >= slowest)
    steps = math.floor(slowest / step) + 1
    arms = [
        Counter(int(min(time / (steps * step) * BINS, BINS - 1)) for time in arm)
        for arm in (experiment.hit_seconds, experiment.miss_seconds)
    ]
    tallest = max(count for arm in arms for count in arm.values())
    hits, misses = (
        [(index * PLOT_WIDTH / BINS, round(ARM_HEIGHT * count / tallest, 1)) for index, count in arm.items()]
        for arm in arms
    )
    ticks = [(round(i * PLOT_WIDTH / steps, 1), f"{i * step * 1000:,g}") for i in range(steps + 1)]
    return Histogram(hits, misses, ticks)


def as_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("partywall.audit", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    to_fix: dict[tuple[str, str], list[Check]] = {}
    for check in report.checks:
        if check.finding.fix:
            to_fix.setdefault((check.name, check.finding.fix), []).append(check)
    return environment.get_template("page.html").render(
        report=report,
        to_fix=list(to_fix.values()),
        tally=Counter(check.finding.status for check in report.checks),
        version=version("partywall"),
        histogram=histogram,
        median=median,
        captions=CAPTIONS,
        levels=LEVELS,
    )
