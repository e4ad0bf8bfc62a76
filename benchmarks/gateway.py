"""The gateway workload: a short chat to an upstream that answers at once, through partywall and LiteLLM.

Run it as `python -m benchmarks.gateway --litellm COMMAND`. It needs `wrk`, and starts everything else.
"""

import json
import multiprocessing
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
import uvloop
from aiohttp import web

from benchmarks import results
from benchmarks.targets import BenchmarkError, Target, others_paused
from partywall.checkpoint.hub import find_checkpoint
from partywall.text.tokenizer import Tokenizer

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER = "The capital of France is Paris."
USAGE = {"prompt_tokens": 42, "completion_tokens": 8, "total_tokens": 50}
ROUTE = "/v1/chat/completions"
CONNECTIONS = 32
START_TIMEOUT = 180

# Each request has other words, so that the probe monitor does its whole work.
WRK_SCRIPT = """
local words = {}
for word in ([[harbour ledger winter signal orchard marble engine letter window garden silver market
  bridge candle forest ticket valley pencil thunder basket mirror island copper lantern]]):gmatch("%a+") do
  words[#words + 1] = word
end
local headers = {["Content-Type"] = "application/json", Authorization = "Bearer " .. os.getenv("KEY")}
function request()
  local text = {}
  for n = 1, 12 do text[n] = words[math.random(#words)] end
  local message = '{"role": "user", "content": "' .. table.concat(text, " ") .. '"}'
  local body = '{"model": "chat", "max_tokens": 16, "messages": [' .. message .. ']}'
  return wrk.format("POST", nil, headers, body)
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), e.status + e.connect + e.read + e.write)
end
"""


class InstantUpstream:
    """Answers as vLLM does with its prefix cache off: a stream to partywall, and all at once to LiteLLM."""

    def __init__(self) -> None:
        self._tokenizer = Tokenizer(find_checkpoint(SOURCE, weights=False))
        self._ids = [*self._tokenizer.encode(ANSWER).ids, self._tokenizer.named_id("eos_token")]

    async def answer(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read() or b"{}")
        reply: dict[str, Any] = {}
        match request.path:
            case "/metrics":
                return web.Response(text='vllm:cache_config_info{enable_prefix_caching="False"} 1\n')
            case "/v1/models":
                reply = {"data": [{"id": "chat", "max_model_len": 4096}]}
            case "/tokenize":
                reply = {"tokens": self._tokenizer.encode(body["prompt"]).ids}
            case "/v1/completions" if body.get("stream"):
                return _stream(self._events(body))
            case "/v1/chat/completions" if body.get("stream"):
                return _stream(_chunks())
            case "/v1/chat/completions":
                choice = {
                    "index": 0,
                    "message": {"role": "assistant", "content": ANSWER},
                    "finish_reason": "stop",
                }
                reply = {"id": "c", "object": "chat.completion", "created": 0, "model": "chat"}
                reply |= {"choices": [choice], "usage": USAGE}
        return web.Response(body=orjson.dumps(reply), content_type="application/json")

    def _events(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        ids, head = self._ids[: body["max_tokens"]], {"id": "c", "created": 0, "model": "chat"}
        for count, token in enumerate(ids, 1):
            choice = {"index": 0, "text": "", "token_ids": [token]}
            choice["prompt_token_ids"] = body["prompt"] if count == 1 else None
            choice["finish_reason"] = "stop" if count == len(ids) else None
            yield head | {"choices": [choice]}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(ids)}
        yield head | {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}}}


def _chunks() -> Iterator[dict[str, Any]]:
    head = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "chat"}
    for token in re.findall(r" ?\w+|\.", ANSWER):
        yield head | {"choices": [{"index": 0, "delta": {"content": token}, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    yield head | {"choices": [], "usage": USAGE}


def _stream(events: Iterator[dict[str, Any]]) -> web.Response:
    data = b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events)
    return web.Response(body=data + b"data: [DONE]\n\n", content_type="text/event-stream")


def serve_upstream(port: int) -> None:
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", InstantUpstream().answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, loop=uvloop.new_event_loop())


@contextmanager
def upstream() -> Iterator[Target]:
    port = free_port()
    process = multiprocessing.get_context("spawn").Process(target=serve_upstream, args=(port,))
    process.start()
    try:
        yield _wait_for_answer(Target("upstream", f"http://127.0.0.1:{port}", ("none",)))
    finally:
        process.kill()


@contextmanager
def partywall(
    folder: Path, upstream_url: str, command: list[str], *, hosted: bool = False
) -> Iterator[Target]:
    """It is named for its folder."""
    folder.mkdir()
    port, config = free_port(), folder / "partywall.yaml"
    model = {"name": "chat", "source": SOURCE, "upstream": {"kind": "vllm", "urls": [upstream_url]}}
    if hosted:
        provider = {"api": "openai", "url": upstream_url, "model": "chat"}
        model = {"name": "chat", "max_model_len": 4096, "provider": provider}
    config.write_text(json.dumps({"port": port, "admin_port": 0, "data_dir": "data", "models": [model]}))
    limits = ["--rpm", "10000000", "--tpm", "1000000000", "--concurrency", "1000"]
    key = subprocess.check_output(
        [*command, "tenant", "add", "bench", *limits, "--config", config], text=True
    )
    with running(
        folder.name, [*command, "serve", "--config", str(config)], port, key.strip(), folder
    ) as target:
        yield target


@contextmanager
def litellm(folder: Path, upstream_url: str, command: str, *, hosted: bool) -> Iterator[Target]:
    port, config, key = free_port(), folder / "litellm.yaml", f"sk-{secrets.token_hex(16)}"
    route = {
        "model": "openai/chat" if hosted else "hosted_vllm/chat",
        "api_base": f"{upstream_url}/v1",
        "api_key": "none",
    }
    models = [{"model_name": "chat", "litellm_params": route}]
    config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": key}}))
    flags = ["--host", "127.0.0.1", "--port", str(port), "--config", str(config), "--telemetry", "False"]
    with running("litellm", [command, *flags], port, key, folder) as target:
        yield target


@contextmanager
def running(name: str, command: list[str], port: int, key: str, folder: Path) -> Iterator[Target]:
    # These keep LiteLLM from fetching its tables, and from spending time on logs.
    local = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")
    env = os.environ | {f"LITELLM_LOCAL_{table}": "True" for table in local} | {"LITELLM_LOG": "ERROR"}
    log = folder / f"{name}.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as process:
        try:
            yield _wait_for_answer(Target(name, f"http://127.0.0.1:{port}", (key,), pid=process.pid), log)
        finally:
            process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def _wait_for_answer(target: Target, log: Path | None = None) -> Target:
    body = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {target.keys[0]}"}
    deadline = time.monotonic() + START_TIMEOUT
    while time.monotonic() < deadline:
        with (
            suppress(OSError),
            urllib.request.urlopen(urllib.request.Request(target.url + ROUTE, body, headers)) as reply,
        ):
            if json.load(reply)["choices"][0]["message"]["content"] != ANSWER:
                raise BenchmarkError(f"{target.name} changed the upstream's answer")
            return target
        time.sleep(0.2)
    raise BenchmarkError(f"{target.name} didn't start\n{log.read_text()[-2000:] if log else ''}")


def wrk(target: Target, script: Path, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the median latency in milliseconds."""
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), target.url + ROUTE]
    output = subprocess.check_output(command, text=True, env=os.environ | {"KEY": target.keys[0]})
    requests, microseconds, latency, errors = map(float, output.splitlines()[-1].split())
    if errors or not requests:
        raise BenchmarkError(f"{target.name} failed {errors:.0f} of {requests:.0f} requests")
    return requests / microseconds * 1e6, latency / 1000


def measure(
    direct: Target, gateways: list[Target], script: Path, runs: int, seconds: int
) -> list[results.Comparison]:
    rates: dict[str, list[float]] = {gateway.name: [] for gateway in gateways}
    added: dict[str, list[float]] = {gateway.name: [] for gateway in gateways}
    for gateway in gateways:
        wrk(gateway, script, 4, 2)
    for _ in range(runs):
        for gateway in gateways:
            with others_paused(gateway, gateways):
                floor = wrk(direct, script, 1, 1)[1]
                added[gateway.name].append(wrk(gateway, script, 1, seconds)[1] - floor)
                rates[gateway.name].append(wrk(gateway, script, CONNECTIONS, seconds)[0])
                time.sleep(1)  # for the requests that wrk left unanswered
    return [
        results.Comparison(f"gateway, {CONNECTIONS} connections", "requests/s", True, rates),
        results.Comparison("gateway, 1 connection", "ms added", False, added),
    ]


def main(
    command: Annotated[str, typer.Option("--litellm", help="LiteLLM's command.")] = "litellm",
    release: Annotated[
        str | None, typer.Option(help="Another release's partywall command, to measure in LiteLLM's place.")
    ] = None,
    provider: Annotated[bool, typer.Option(help="Use the upstream as a provider, with the marker.")] = False,
    runs: Annotated[int, typer.Option(min=1)] = 3,
    seconds: Annotated[int, typer.Option(min=1, help="The length of each run.")] = 5,
    output: Annotated[Path | None, typer.Option("--json", help="Save the figures here.")] = None,
) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        script = folder / "chat.lua"
        script.write_text(WRK_SCRIPT)
        direct = stack.enter_context(upstream())
        own_command = [sys.executable, "-m", "partywall"]
        ours = partywall(folder / "partywall", direct.url, own_command, hosted=provider)
        peer = (
            partywall(folder / "release", direct.url, [release])
            if release
            else litellm(folder, direct.url, command, hosted=provider)
        )
        gateways = [stack.enter_context(ours), stack.enter_context(peer)]
        comparisons = measure(direct, gateways, script, runs, seconds)
    if output:
        results.save(output, label="", comparisons=[asdict(each) for each in comparisons])
    print(results.comparison_table(comparisons))


if __name__ == "__main__":
    try:
        typer.run(main)
    except (BenchmarkError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
