"""How often the monitor flags each kind of traffic."""

from collections.abc import Sequence
from random import Random
from statistics import median

from benchmarks.probes.traffic import Traffic, replay
from partywall.config.monitor import MonitorConfig
from partywall.tenancy.monitor import ProbeMonitor

PROBES = 100
ORDINARY_REQUESTS = 500


def first_alert(traffic: Traffic, seed: int, limit: int) -> int | None:
    """How many requests, cover aside, were sent up to the first alert. None if `limit` raised none."""
    rng = Random(f"{traffic.__name__} {seed}")
    monitor = ProbeMonitor(MonitorConfig(), key=rng.randbytes(32))
    sent = 0
    for request, verdict in replay(monitor, traffic(rng), gap=rng.choice([0.01, 0.1, 1.0])):
        sent += not request.cover
        if verdict.alerts:
            return sent
        if sent == limit:
            break
    return None


def report(title: str, kinds: Sequence[Traffic], runs: int, limit: int) -> None:
    print(f"\n{title}: runs flagged within {limit} requests, and the median request that did it")
    total = 0
    for traffic in kinds:
        alerts = [sent for seed in range(runs) if (sent := first_alert(traffic, seed, limit)) is not None]
        total += len(alerts)
        print(
            f"  {traffic.__name__:30} {len(alerts):4}/{runs}  {median(alerts) if alerts else '':>5}",
            flush=True,
        )
    print(f"  {'all':30} {total:4}/{runs * len(kinds)}  {total / runs / len(kinds):.1%}")
