"""A server's start, requests and memory with a full disk tier, and with ten times the tenants and files."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.client import Client, Request, in_turn
from benchmarks.deployment import Deployment, whole_pages
from benchmarks.generation import random_tokens
from benchmarks.results import markdown_table, significant
from benchmarks.targets import BenchmarkError
from partywall.checkpoint.hub import Checkpoint

GROWTH = 10
AT_ONCE = 8
SALT = "disk-scaling"
# The same at both sizes, and small, so that resident memory shows what the tenants and the files cost.
WINDOWS_IN_THE_POOL = 2 * AT_ONCE


@dataclass(frozen=True)
class Restart:
    tenants: int
    files: int
    ready_seconds: float
    first_hit_seconds: float  # from the launch too
    request_ms: float
    misses: int
    ready_mb: float
    resident_mb: float  # once every tenant has been served
    stop_seconds: float


FIGURES = {
    "tenants": "tenants",
    "files": "files on disk",
    "ready_seconds": "seconds until ready",
    "first_hit_seconds": "seconds until the first hit",
    "request_ms": "ms for each request",
    "misses": "requests that missed",
    "ready_mb": "resident MB when ready",
    "resident_mb": "resident MB at the end",
    "stop_seconds": "seconds to stop",
}


async def disk_scaling(
    folder: Path, checkpoint: Checkpoint, *, tenants: int, tokens: int, runs: int, seed: int
) -> list[list[Restart]]:
    """The restarts of the small deployment, and those of the large one. They take turns."""
    random, window = Random(seed), tokens + 1
    pool = {"max_model_len": window, "kv_cache_tokens": WINDOWS_IN_THE_POOL * window}
    filled: dict[Deployment, list[Request]] = {}
    for count in (tenants, GROWTH * tenants):
        print(f"storing a prompt for each of {count} tenants", file=sys.stderr)
        server = Deployment(folder / str(count), checkpoint, tenants=count, disk_tokens=tokens, **pool)
        requests = [Request(random_tokens(random, tokens), 1, tenant) for tenant in range(count)]
        with server.running() as target:
            async with Client(target, SALT) as client:
                await client.complete_all(requests, AT_ONCE)
        filled[server] = [replace(each, reusable_tokens=whole_pages(tokens - 1)) for each in requests]

    restarts: dict[Deployment, list[Restart]] = {server: [] for server in filled}
    for run in range(runs):
        for server, requests in filled.items():
            print(f"run {run + 1}, {len(requests)} tenants", file=sys.stderr)
            random.shuffle(requests)  # or they would follow the order in which the server reads its files
            restarts[server].append(await _restart(server, requests))
    return list(restarts.values())


async def _restart(server: Deployment, requests: Sequence[Request]) -> Restart:
    """Every tenant repeats its prompt: one at a time until the first hit, and then several at once."""
    files = len(server.files())
    server.drop_file_cache()
    misses = 0
    launched = time.perf_counter()
    with server.running() as target:
        ready = time.perf_counter()
        process = target.processes()[0]
        ready_bytes = process.memory_info().rss
        async with Client(target, SALT) as client:

            async def hits(request: Request) -> bool:
                nonlocal misses
                hit = (await client.reply(request)).cached_tokens == request.reusable_tokens
                misses += not hit
                return hit

            while not await hits(requests[misses]):
                if misses == len(requests) - 1:
                    raise BenchmarkError(f"{misses} of {len(requests)} prompts missed after a restart")
            first_hit = time.perf_counter()
            rest = requests[misses + 1 :]
            seconds = await in_turn(hits, rest, AT_ONCE)
        resident_bytes = process.memory_info().rss
        stopping = time.perf_counter()
    return Restart(
        tenants=len(requests),
        files=files,
        ready_seconds=ready - launched,
        first_hit_seconds=first_hit - launched,
        request_ms=seconds / len(rest) * 1000,
        misses=misses,
        ready_mb=ready_bytes / 1e6,
        resident_mb=resident_bytes / 1e6,
        stop_seconds=time.perf_counter() - stopping,
    )


def disk_scaling_table(sizes: Sequence[Sequence[Restart]]) -> str:
    rows = [["median", "small", "large", "ratio"]]
    for name, label in FIGURES.items():
        small, large = (median(getattr(restart, name) for restart in restarts) for restarts in sizes)
        shown = (f"{each:,}" if isinstance(each, int) else significant(each) for each in (small, large))
        rows.append([label, *shown, f"{large / small:.2f}" if small else ""])
    return markdown_table(rows)
