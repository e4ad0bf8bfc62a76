"""Draws saved comparisons as one self-contained SVG of ratios."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median

from benchmarks.results import Comparison, significant
from benchmarks.targets import BenchmarkError

WIDTH, MARGIN, TOP, ROW = 880, 24, 92, 42
BARS_LEFT, BARS_WIDTH = 270, 380
INK, MUTED, AHEAD, BEHIND = "#1f2328", "#59636e", "#1f6feb", "#bc4c00"


@dataclass(frozen=True)
class Bar:
    workload: str
    peer: str
    ratio: float
    figures: str


def chart(files: Sequence[Path]) -> str:
    bars: list[Bar] = []
    subjects, machines = set(), set()
    for file in files:
        try:
            report = json.loads(file.read_text())
            comparisons = [Comparison(**fields) for fields in report["comparisons"]]
            machines.add("{cores} cores of {cpu}".format_map(report["hardware"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"{file} is not a saved comparison: {error!r}") from None
        for comparison in comparisons:
            subjects.add(comparison.subject)
            bars += _bars(comparison, report["label"])
    if not bars:
        raise BenchmarkError("no workload in these files has a peer")
    return _draw(
        f"{', '.join(sorted(subjects))} as a multiple of each peer",
        f"Medians of interleaved runs on {'; '.join(sorted(machines))}. Longer is better.",
        bars,
    )


def _bars(comparison: Comparison, label: str) -> list[Bar]:
    workload = f"{comparison.workload}, {label}" if label else comparison.workload
    medians = {target: significant(median(samples)) for target, samples in comparison.samples.items()}
    return [
        Bar(workload, peer, ratio, f"{medians[comparison.subject]} vs {medians[peer]} {comparison.unit}")
        for peer, ratio in comparison.ratios().items()
    ]


def _draw(title: str, subtitle: str, bars: list[Bar]) -> str:
    scale = BARS_WIDTH / math.ceil(max(1, *(bar.ratio for bar in bars)))
    bottom, parity = TOP + ROW * len(bars), BARS_LEFT + scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 16}" width="{WIDTH}" '
        'role="img" font-family="system-ui, Helvetica, Arial, sans-serif">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        _text(MARGIN, 34, title, size=18, bold=True),
        _text(MARGIN, 56, subtitle, color=MUTED),
    ]
    for index, bar in enumerate(bars):
        middle, length = TOP + ROW * (index + 0.5), bar.ratio * scale
        color = AHEAD if bar.ratio >= 1 else BEHIND
        parts += [
            _text(MARGIN, middle - 2, bar.workload, size=14, bold=True),
            _text(MARGIN, middle + 13, f"vs {bar.peer}", color=MUTED),
            f'<rect x="{BARS_LEFT}" y="{middle - 11}" width="{length:.1f}" height="22" fill="{color}"/>',
            _text(max(BARS_LEFT + length, parity) + 8, middle + 5, f"{bar.ratio:.2f}", size=14, bold=True),
            _text(WIDTH - MARGIN, middle + 5, bar.figures, color=MUTED, anchor="end"),
        ]
    parts += [
        f'<path d="M{parity:.1f} {TOP}V{bottom}" stroke="{INK}" stroke-dasharray="4 3"/>',
        _text(parity, TOP - 6, "peer = 1", color=MUTED, anchor="middle"),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _text(
    x: float, y: float, text: str, size: int = 12, color: str = INK, anchor: str = "start", bold: bool = False
) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" font-weight="{600 if bold else 400}" '
        f'fill="{color}" text-anchor="{anchor}">{escape(text)}</text>'
    )
