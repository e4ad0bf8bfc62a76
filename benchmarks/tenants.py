"""A request's overhead with 1,000 tenants and with two: `python -m benchmarks.tenants`. It needs wrk.

Two gateways take turns in front of an upstream that answers at once. Every tenant has all three limits
and sends in rotation, and the probe monitor, usage records and request log are on.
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

COUNTS = (2, 1000)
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


def start(folder: Path, tenants: int, upstream_url: str) -> Server:
    with closing(Store.open(folder / "data")) as store:
        keys = [store.add_tenant(f"t{index}", **LIMITS) for index in range(tenants)]
    (folder / "load.lua").write_text(SCRIPT % (",".join(map(json.dumps, keys)), json.dumps(CHAT)))
    model = {"name": "chat", "source": SOURCE, "upstream": {"kind": "vllm", "urls": [upstream_url]}}
    return Server(folder, {"models": [model]})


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
        servers = [stack.enter_context(start(folder / str(count), count, url)) for count in COUNTS]
        samples: list[list[tuple[float, ...]]] = [[] for _ in servers]
        for _ in range(1 + runs):
            for server, figures in zip(servers, samples, strict=True):
                figures.append((*load(server, 32, seconds), 1000 / load(server, 1, seconds // 2 or 1)[0]))

    few, many = ([median(column) for column in zip(*figures[1:], strict=True)] for figures in samples)
    names = (
        "requests/s at 32 connections",
        "gateway CPU for each, in µs",
        "round trip at 1 connection, in ms",
    )
    rows = [
        [name, significant(a), significant(b), f"{b / a:.2f}"]
        for name, a, b in zip(names, few, many, strict=True)
    ]
    print(markdown_table([["median", *(f"{count:,} tenants" for count in COUNTS), "ratio"], *rows]))


if __name__ == "__main__":
    typer.run(main)
