"""Analyses a saved file of `arm,seconds` rows."""

import csv
import math
import re
from pathlib import Path

from partywall.audit.findings import Check, Experiment, Finding, Report
from partywall.audit.significance import ALPHA, REQUIRED_D, ks_test, samples_needed, smallest_d
from partywall.config.files import read_text
from partywall.core.errors import SetupError

DELIMITERS = ",;\t|"
NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)


def analyse(path: Path, required_d: float = REQUIRED_D) -> Report:
    hits, misses = read_timings(path)
    d, p_value = ks_test(hits, misses)
    visible = smallest_d(min(len(hits), len(misses)), ALPHA)
    evidence = [Experiment("saved-timings", hits, misses, ALPHA, visible, by_timing=p_value < ALPHA)]
    figures = f"D = {d:.3f}, p = {p_value:.2g}, from {len(hits):,} hits and {len(misses):,} misses"
    if p_value < ALPHA:
        fix = "If the hits were primed by another tenant, give each tenant a cache of its own."
        finding = Finding("leak", f"Hits are faster: {figures}.", fix, experiments=evidence)
    elif visible is None or visible > required_d:
        needed = samples_needed(required_d, ALPHA, interim_looks=False)
        fix = f"Collect at least {needed} samples in each arm, to see D = {required_d}."
        finding = Finding("inconclusive", f"Too few samples: {figures}.", fix, None, evidence, visible)
    else:
        finding = Finding(
            "pass", f"Hits are not significantly faster: {figures}.", None, None, evidence, visible
        )
    return Report(path.name, [Check("cache-sharing", None, None, finding)])


def read_timings(path: Path) -> tuple[list[float], list[float]]:
    """The hit and the miss times. Lines above the header and other columns are passed over."""
    lines = read_text(path).split("\n")
    start, delimiter, header = _find_header(path, lines)
    arms: dict[str, list[float]] = {"hit": [], "miss": []}
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = _cells(line, delimiter)
        if not any(cells) or cells == header or cells[0].startswith("#"):
            continue
        row = dict(zip(header, cells, strict=False))
        arm, seconds = row.get("arm", ""), row.get("seconds", "")
        where = f"{path}, line {number}"
        if any(cells[len(header) :]):
            raise SetupError(f"{where}: more cells than the header has; write seconds with a decimal point")
        if arm not in arms:
            raise SetupError(f"{where}: the arm is {arm[:40]!r}, but must be hit or miss")
        if not NUMBER.fullmatch(seconds) or not math.isfinite(value := float(seconds.replace(",", "."))):
            raise SetupError(f"{where}: {seconds[:40]!r} is not a time in seconds, such as 0.25")
        arms[arm].append(value)
    for arm, times in arms.items():
        if not times:
            raise SetupError(f"{path} has no row whose arm is {arm}")
    return arms["hit"], arms["miss"]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = _cells(line, delimiter)
            if cells.count("arm") == cells.count("seconds") == 1:
                return index, delimiter, cells
    raise SetupError(f"{path} has no header with the columns arm and seconds, once each; add `arm,seconds`")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = [line]
    return [cell.strip().lower() for cell in cells]
