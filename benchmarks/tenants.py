"""A request's overhead with 1,000 tenants and with two: `python -m benchmarks.tenants`. It needs wrk.

Gateways take turns in front of an upstream that answers at once. Every tenant has all three limits and
sends in rotation, and the probe monitor, usage records and request log are on. In one, each has a budget too.
"""

import json
import re
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import psutil
import typer

from benchmarks.gateway import ROUTE, SOURCE, upstream
from benchmarks.results import markdown_table, significant
from partywall.tenancy.store import Store
from tests.support.server import Server

GATEWAYS = {  # how many tenants each has, and their budget
    "2 tenants": (2, None),
    "1,000 tenants": (1000, None),
    "1,000 with budgets": (1000, 10**6),
}
PRICE = {"input": 1, "output": 1}
LIMITS = {"rpm": 10**9, "tpm": 10**12, "concurrency": 1000}
CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Say hello to %d."}], "max_tokens": 16}

SCRIPT = """
local keys, count = {%s}, 0
function request()
  count = count + 1
  local headers = {Authorization = "Bearer " .. keys[count %% #keys + 1]}
  return wrk.format("POST", nil, headers, string.format([[%s]], count))
end
"""


def start(folder: Path, tenants: int, budget: int | None, upstream_url: str) -> Server:
    with closing(Store.open(folder / "data")) as store:
        keys = [store.add_tenant(f"t{index}", budget=budget, **LIMITS) for index in range(tenants)]
    (folder / "load.lua").write_text(SCRIPT % (",".join(map(json.dumps, keys)), json.dumps(CHAT)))
    model = {"name": "chat", "source": SOURCE, "upstream": {"kind": "vllm", "urls": [upstream_url]}}
    return Server(folder, {"models": [model | {"price": PRICE}]})


def load(server: Server, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the gateway's processor time for each in microseconds."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    command = [
        "wrk",
        "-t1",
        f"-c{connections}",
        f"-d{seconds}",
        "-s",
        server.folder / "load.lua",
        server.url + ROUTE,
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if re.search(r"Non-2xx|Socket errors| 0 requests in", report):
        raise SystemExit(f"requests failed or went unanswered:\n{report}")
    spent = sum(process.cpu_times()[:2]) - before
    requests = int(re.findall(r"(\d+) requests in", report)[0])
    return float(re.findall(r"Requests/sec: +(\S+)", report)[0]), spent / requests * 1e6


def main(runs: int = 5, seconds: int = 2) -> None:
    with ExitStack() as stack:
        url = stack.enter_context(upstream()).url
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            stack.enter_context(start(folder / name, *tenants, url)) for name, tenants in GATEWAYS.items()
        ]
        samples: list[list[tuple[float, ...]]] = [[] for _ in servers]
        for _ in range(1 + runs):
            for server, figures in zip(servers, samples, strict=True):
                figures.append((*load(server, 32, seconds), 1000 / load(server, 1, seconds // 2 or 1)[0]))

    medians = [[median(column) for column in zip(*figures[1:], strict=True)] for figures in samples]
    names = (
        "requests/s at 32 connections",
        "gateway CPU for each, in µs",
        "round trip at 1 connection, in ms",
    )
    rows = [
        [name, significant(first), *(f"{significant(other)} ({other / first:.2f}x)" for other in others)]
        for name, first, *others in zip(names, *medians, strict=True)
    ]
    print(markdown_table([["median", *GATEWAYS], *rows]))


if __name__ == "__main__":
    typer.run(main)
