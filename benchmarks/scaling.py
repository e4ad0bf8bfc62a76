"""One server's time and memory at a load, and at ten times that load."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import median

from benchmarks.client import Client, Request
from benchmarks.generation import random_tokens, warm_up
from benchmarks.results import markdown_table, significant
from benchmarks.targets import BenchmarkError, Target

SAMPLE_SECONDS = 0.05

# The requests of a size, and how many are in flight.
Load = Callable[[Random, int], tuple[list[Request], int]]


def _queue(random: Random, size: int) -> tuple[list[Request], int]:
    return [Request(random_tokens(random, 32), 4, tenant=index % 16) for index in range(size)], size


def _tenants(random: Random, size: int) -> tuple[list[Request], int]:
    return [Request(random_tokens(random, 32), 4, tenant) for tenant in range(size)], 8


def _prompt(random: Random, size: int) -> tuple[list[Request], int]:
    return [Request(random_tokens(random, size), 1)], 1


# The small size goes first: memory that the large one leaves resident would hide its rise.
LOADS: dict[str, tuple[Load, tuple[int, int]]] = {
    "queue": (_queue, (16, 160)),
    "tenants": (_tenants, (16, 160)),
    "prompt": (_prompt, (800, 8000)),
}


@dataclass(frozen=True)
class Point:
    load: str
    size: int
    seconds: list[float]
    peak_mb: float
    rise_mb: float  # the most that one run added to what was resident before it


async def scaling(target: Target, loads: Sequence[str], runs: int, seed: int) -> list[Point]:
    if target.pid is None:
        raise BenchmarkError(f"reading {target.name}'s memory needs its pid=")
    if "tenants" in loads:
        _, sizes = LOADS["tenants"]
        target.key(max(sizes) - 1)  # too few keys stop the run now, not minutes into it
    random = Random(seed)
    async with Client(target) as client:
        await warm_up(client, random)
    points = []
    for name in loads:
        load, sizes = LOADS[name]
        for size in sizes:
            measured = [await _measure(target, *load(random, size)) for _ in range(runs)]
            seconds, peaks, rises = zip(*measured, strict=True)
            points.append(Point(name, size, list(seconds), max(peaks), max(rises)))
    return points


async def _measure(target: Target, requests: list[Request], at_once: int) -> tuple[float, float, float]:
    processes = target.processes()

    def resident_mb() -> float:
        return sum(process.memory_info().rss for process in processes) / 1e6

    before = peak = resident_mb()
    async with Client(target) as client:
        work = asyncio.create_task(client.complete_all(requests, at_once))
        while not work.done():
            await asyncio.wait([work], timeout=SAMPLE_SECONDS)
            peak = max(peak, resident_mb())
    return work.result(), peak, peak - before


def scaling_table(points: Sequence[Point]) -> str:
    rows = [["load", "size", "seconds", "growth", "peak MB", "rise MB"]]
    base: dict[str, float] = {}
    for point in points:
        seconds = median(point.seconds)
        growth = seconds / base.setdefault(point.load, seconds)
        figures = [significant(seconds), f"{growth:.1f}", f"{point.peak_mb:.0f}", f"{point.rise_mb:.0f}"]
        rows.append([point.load, str(point.size), *figures])
    return markdown_table(rows)
