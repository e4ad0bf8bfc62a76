"""A quiet tenant's latency while its neighbours do their worst, over its latency alone."""

import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.client import Client
from benchmarks.deployment import Deployment
from benchmarks.fairness import QUIET_TENANT, Latencies, Quiet, alone, crowded, send
from benchmarks.generation import warm_up
from benchmarks.neighbours import LOADS, Neighbours
from benchmarks.results import markdown_table, significant
from benchmarks.targets import BenchmarkError, Target, first_error
from partywall.checkpoint.hub import Checkpoint

WINDOWS_IN_THE_POOL = 4


@dataclass(frozen=True)
class Outcome:
    load: str
    neighbours: int
    refusals: int  # of the neighbours' requests
    latencies: Latencies | None
    failure: str = ""


def deployment(folder: Path, checkpoint: Checkpoint, *, neighbours: int, window: int) -> Deployment:
    pool = WINDOWS_IN_THE_POOL * window
    return Deployment(folder, checkpoint, tenants=1 + neighbours, max_model_len=window, kv_cache_tokens=pool)


async def outcomes(
    target: Target, control: Target, cases: Iterable[tuple[str, int]], quiet: Quiet, *, window: int, seed: int
) -> AsyncIterator[Outcome]:
    """A case is a load, and how many neighbours send it. One that fails doesn't stop the rest.

    The latency alone is that on `control`, a twin that never sees a neighbour. The target itself would need
    a rest after each case.
    """
    random = Random(seed)
    async with Client(target) as client, Client(control) as twin:
        await warm_up(client, random)
        await warm_up(twin, random)
        for load, count in cases:
            tenants = [QUIET_TENANT + 1 + index for index in range(count)]
            neighbours = Neighbours(target, LOADS[load], tenants, window)
            measured, failure = None, ""
            try:
                await send(client, random, quiet)  # answered once the last case's work is cleared away
                baseline = await alone(twin, random, quiet)
                async with neighbours.busy(random):
                    times = await crowded(client, random, quiet, baseline)
                measured = times  # only now, since leaving checks that there was a load
            except* BenchmarkError as errors:
                failure = str(first_error(errors))
            figure = f"{measured.slowdown:.2f} times as long" if measured else failure
            print(f"{load}, from {count}: {figure}", file=sys.stderr)
            yield Outcome(load, count, neighbours.refusals, measured, failure)


def starving_table(outcomes: Sequence[Outcome]) -> str:
    names = ["alone ms", "back to back", "after a pause", "slowest", "slowdown"]
    rows = [["load", "neighbours", "their refusals", *names]]
    for outcome in outcomes:
        figures = ["", "", "", "", "failed"]
        if times := outcome.latencies:
            slowest = max(times.back_to_back + times.after_a_pause)
            seconds = [median(times.back_to_back), median(times.after_a_pause), slowest]
            ratios = [*map(times.over_alone, seconds), times.slowdown]
            figures = [significant(median(times.alone) * 1000), *(f"{ratio:.2f}" for ratio in ratios)]
        rows.append([outcome.load, str(outcome.neighbours), str(outcome.refusals), *figures])
    return markdown_table(rows)
