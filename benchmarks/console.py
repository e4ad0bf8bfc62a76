"""The console and the exports over a large store: `python -m benchmarks.console [--database-url URL]`.

Each page is opened again and again while a tenant with a budget sends one request after another to an
upstream that answers at once.
"""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

import psutil
import typer

from benchmarks.results import markdown_table
from partywall.http.admin.console.pages import PAGES
from partywall.tenancy.store import Store
from partywall.tenancy.usage import UsageRecord
from tests.support.operated import Operated, Relay
from tests.support.records import write_records

DAYS, BATCH, TURNS = 90, 50_000, 5
PRICES = {"chat": "0.2 0.02 0.2 0.6", "embed": "0.02 0.02 0.02 0"}
PATHS = [
    *(route.format(name="t0") for route in PAGES),
    "/?range=90d",
    "/console/tenants?sort=budget&page=50",
    "/metrics",
]


def fill(store: Store, tenants: int, records: int) -> None:
    """All tenants are equally busy, which gives the running totals the most rows."""
    for index in range(tenants):
        store.add_tenant(f"t{index}", budget=1)
    random, end = Random(0), round(time.time() * 1000)
    step = DAYS * 86_400_000 / records

    def record(index: int) -> UsageRecord:
        model, prompt = random.choice(list(PRICES)), random.randrange(100, 4000)
        used = (prompt, random.randrange(prompt), 200) if model == "chat" else (prompt, 0, 0)
        at, tenant = end - round((records - index) * step), f"t{random.randrange(tenants)}"
        return UsageRecord(at, f"{index:032x}", tenant, "key", model, *used, "completed", 0, PRICES[model])

    for start in range(0, records, BATCH):
        write_records(store, [record(index) for index in range(start, min(start + BATCH, records))])


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def beside_traffic(server: Operated, name: str, work: Callable[[], object], turns: int = TURNS) -> list[str]:
    process, waits, memory = psutil.Process(server.process.pid), [], []
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(lambda: [timed(work) for _ in range(turns)])
        while not working.done():
            waits.append(timed(lambda: server.ask("sender").raise_for_status()))
            memory.append(process.memory_info().rss / 1e6)
    figures = median(working.result()), max(working.result()), median(waits), max(waits), max(memory)
    return [name, *(f"{figure:,.0f}" for figure in figures)]


def read_whole(server: Operated, path: str) -> None:
    with server.admin.stream("GET", path) as reply:
        for _ in reply.raise_for_status().iter_raw():
            pass


def main(tenants: int = 5000, records: int = 5_000_000, database_url: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Relay()) as relay:
        with closing(Store.open(Path(folder, "data"), database_url)) as store:
            fill(store, tenants, records)
        model = relay.model | {"price": {"input": 1, "output": 1}}
        config = {"models": [model], "database_url": database_url, "monitor": {"enabled": False}}
        with Operated(Path(folder), config) as server:
            server.add("sender", budget=10**6)
            rows = [beside_traffic(server, "Nothing", partial(time.sleep, 0.5))]
            rows += [beside_traffic(server, path, partial(read_whole, server, path)) for path in PATHS]
            export = "/admin/usage?by=hour&since=12d"
            rows.append(beside_traffic(server, export, partial(read_whole, server, export), turns=1))
            for flags in ([], ["--since", "30d"], ["--by", "month"]):
                times = [timed(partial(server.cli, "usage", *flags)) for _ in range(3)]
                name = " ".join(["partywall usage", *flags])
                rows.append([name, f"{median(times):,.0f}", f"{max(times):,.0f}", "", "", ""])
    columns = ["Read", "Median, ms", "Slowest, ms", "A tenant's median, ms", "Its slowest, ms", "Memory, MB"]
    print(markdown_table([columns, *rows]))


if __name__ == "__main__":
    typer.run(main)
