"""Figures as a table for people and as JSON for later."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

import psutil

VECTOR_FLAGS = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile", "asimd", "sve")


@dataclass(frozen=True)
class Comparison:
    workload: str
    unit: str
    higher_is_better: bool
    samples: dict[str, list[float]]  # by target, the subject first
    noise: dict[str, list[float]] = field(default_factory=dict)  # cores that other programs took in each run

    @property
    def subject(self) -> str:
        return next(iter(self.samples))

    def ratios(self) -> dict[str, float]:
        """For each peer, how many times better the subject's median is."""
        ours = median(self.samples[self.subject])
        return {
            peer: ours / median(theirs) if self.higher_is_better else median(theirs) / ours
            for peer, theirs in self.samples.items()
            if peer != self.subject
        }


def comparison_table(comparisons: Sequence[Comparison]) -> str:
    rows = [["workload", "target", "median", "range", "noise", "ratio"]]
    for comparison in comparisons:
        ratios = comparison.ratios()
        for target, samples in comparison.samples.items():
            rows.append(
                [
                    comparison.workload,
                    target,
                    f"{significant(median(samples))} {comparison.unit}",
                    f"{significant(min(samples))} to {significant(max(samples))}",
                    f"{max(comparison.noise[target]):.2f}" if target in comparison.noise else "",
                    f"{ratios[target]:.2f}" if target in ratios else "",
                ]
            )
    return markdown_table(rows)


def significant(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 99.95 else f"{figure:#.3g}"


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = facts.get("flags", facts.get("Features", "")).split()
    return {
        "cpu": facts.get("model name", platform.machine()),
        "cores": psutil.cpu_count(logical=False),
        "vector_flags": [flag for flag in VECTOR_FLAGS if flag in flags],
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "python": platform.python_version(),
    }


def save(path: Path, **content: Any) -> None:
    report = {"date": datetime.now(UTC).isoformat(timespec="seconds"), "hardware": hardware(), **content}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=2) + "\n")
