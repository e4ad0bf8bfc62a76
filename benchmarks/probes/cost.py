"""What the monitor costs in time, beside tokenizing the same prompts, and in memory."""

import time
import tracemalloc
from random import Random
from statistics import median

from benchmarks.probes.traffic import Request
from benchmarks.probes.tuning.ids import text
from benchmarks.probes.words import tokenizer
from partywall.config.monitor import MonitorConfig
from partywall.tenancy.monitor import ProbeMonitor
from partywall.tenancy.monitor.monitor import USER_PROMPTS, USERS

CASES = [  # prompts, tokens in each, max_tokens
    (1, 64, 256),
    (1, 64, 1),
    (1, 512, 1),
    (1, 4096, 1),
    (128, 64, 1),
    (2048, 64, None),
]


def report() -> None:
    rng = Random(0)
    print("prompts  tokens  max_tokens  microseconds  of tokenizing")
    for prompts, tokens, max_tokens in CASES:
        # The slowest path: a named user, and full trails that hold nothing near.
        pool = [text(rng, tokens) for _ in range(300 + prompts)]
        requests = [Request(rng.sample(pool, prompts), max_tokens, "ann") for _ in range(40)]
        if prompts == 1:
            requests = [Request([ids], max_tokens, "ann") for ids in pool]
        calls = [(request.job(), request.narrowing, 0.0) for request in requests]
        monitor = ProbeMonitor(MonitorConfig())
        cost = median(_seconds(monitor.observe, *call) for call in calls * (1500 // len(calls)))
        texts = tokenizer().decode_batch(requests[0].prompts)
        peer = median(_seconds(tokenizer().encode_batch, texts) for _ in range(9))
        print(f"{prompts:7} {tokens:7} {max_tokens or '-':>11} {cost * 1e6:13.1f} {cost / peer:14.1%}")
    print(f"\nA tenant's memory when full: {_full_bytes(rng, named=False) / 1024:.0f} KiB", end="")
    print(f", or {_full_bytes(rng, named=True) / 1024:.0f} KiB with named end users")


def _seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _full_bytes(rng: Random, *, named: bool) -> int:
    users = [str(index // USER_PROMPTS) if named else None for index in range(2 * USERS * USER_PROMPTS)]
    requests = [Request([text(rng, 300)], user=user) for user in users]
    calls = [(request.job(), request.narrowing) for request in requests]
    monitor = ProbeMonitor(MonitorConfig())
    tracemalloc.start()
    for call in calls:
        monitor.observe(*call, time.monotonic())
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held
