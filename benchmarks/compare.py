"""Runs workloads on several targets in turn, so that a slow minute falls on all of them."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from benchmarks import fairness, generation, pooling
from benchmarks.client import Client
from benchmarks.results import Comparison
from benchmarks.targets import BenchmarkError, Target, foreign_cpu_seconds, others_paused

# Thread pools spin for a moment after their last job.
SETTLE_SECONDS = 0.3

Measure = Callable[[Client, Random], Awaitable[float]]


@dataclass(frozen=True)
class Workload:
    unit: str
    measure: Measure
    warm_up: Callable[[Client, Random], Awaitable[object]] = generation.warm_up
    libraries: Collection[str] = ()
    higher_is_better: bool = True


WORKLOADS = {
    "decode": Workload("tokens/s", generation.decode),
    "batch": Workload("tokens/s", generation.batch),
    "prefill": Workload("tokens/s", generation.prefill),
    "saas": Workload("requests/s", generation.saas),
    "embed": Workload("texts/s", pooling.embed, pooling.embed, pooling.EMBEDDERS),
    "rerank": Workload("pairs/s", pooling.rerank, pooling.rerank, pooling.RERANKERS),
    "fairness-1": Workload("slowdown", partial(fairness.flooded, output_tokens=1), higher_is_better=False),
    "fairness-16": Workload("slowdown", partial(fairness.flooded, output_tokens=16), higher_is_better=False),
}


async def compare(name: str, targets: Sequence[Target], runs: int, seed: int) -> Comparison:
    """The first target is the subject, and those of the rest that can run the workload are its peers."""
    workload = WORKLOADS[name]
    entrants = [target for target in targets if _takes_part(target, name)]
    if entrants[:1] != [targets[0]]:
        raise BenchmarkError(f"{targets[0].name} is the first target, so it must run {name}")

    for target in entrants:
        with others_paused(target, targets):
            async with Client(target) as client:
                await workload.warm_up(client, Random(f"{seed} {name} warm-up {target.name}"))

    samples: dict[str, list[float]] = {target.name: [] for target in entrants}
    noise: dict[str, list[float]] = {}
    for run in range(runs):
        for target in entrants[:: -1 if run % 2 else 1]:
            figure, cores = await take_turn(workload.measure, target, targets, Random(f"{seed} {name} {run}"))
            if target.pid or not target.url:
                noise.setdefault(target.name, []).append(cores)
            print(f"{name}, run {run + 1}, {target.name}: {figure:.2f} {workload.unit}", file=sys.stderr)
            samples[target.name].append(figure)
    return Comparison(name, workload.unit, workload.higher_is_better, samples, noise)


async def take_turn(
    measure: Measure, target: Target, targets: Sequence[Target], random: Random
) -> tuple[float, float]:
    """The figure, with the other targets paused, and the cores that other programs took meanwhile."""
    with others_paused(target, targets):
        await asyncio.sleep(SETTLE_SECONDS)
        start, foreign = time.perf_counter(), foreign_cpu_seconds(target)
        async with Client(target) as client:
            figure = await measure(client, random)
        cores = (foreign_cpu_seconds(target) - foreign) / (time.perf_counter() - start)
    return figure, round(max(cores, 0), 2)


def _takes_part(target: Target, name: str) -> bool:
    if unknown := [only for only in target.only if only not in WORKLOADS]:
        raise BenchmarkError(f"{target.name}: there is no workload {unknown[0]}")
    if not target.url:
        return target.name in WORKLOADS[name].libraries
    return not target.only or name in target.only
