"""The harness, against a stand-in server that records its requests and can cut corners."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from random import Random

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks import compare, fairness, generation
from benchmarks.client import Client
from benchmarks.scaling import scaling
from benchmarks.targets import BenchmarkError, Target, foreign_cpu_seconds, others_paused, parse_target
from partywall.config.loading import load_config

KEYS = tuple(f"key-{tenant}" for tenant in range(160))


class StandIn:
    def __init__(self):
        self.requests = []
        self.usage = {}
        self.status = 200
        self.one_at_a_time = asyncio.Lock()

    async def complete(self, request):
        body = await request.json()
        self.requests.append(body | {"key": request.headers.get("authorization"), **request.match_info})
        async with self.one_at_a_time:
            await asyncio.sleep(0.002)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        return web.json_response({"usage": usage | self.usage}, status=self.status)

    def target(self, name="ours", **options):
        return Target(name, f"{self.url}/{name}", **options)


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(compare, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(fairness, "REST_SECONDS", 0)
    stand_in = StandIn()
    app = web.Application()
    app.router.add_post("/{target}/v1/completions", stand_in.complete)
    async with TestServer(app) as running:
        stand_in.url = f"http://127.0.0.1:{running.port}"
        yield stand_in


async def run(workload, target, **options):
    async with Client(target) as client:
        return await workload(client, Random(1), **options)


async def test_targets_take_turns_on_the_same_prompts_and_no_run_repeats_one(server):
    targets = [server.target("a"), server.target("b"), server.target("c", only=("saas",))]
    result = await compare.compare("prefill", [*targets, Target("onnxruntime")], runs=3, seed=1)

    measured = [request for request in server.requests if len(request["prompt"]) == 1024]
    assert [request["target"] for request in measured] == list("abbaab")
    prompts = [tuple(request["prompt"]) for request in measured]
    assert prompts[0::2] == prompts[1::2]
    assert len(set(prompts)) == 3
    assert {name: len(samples) for name, samples in result.samples.items()} == {"a": 3, "b": 3}


@pytest.mark.parametrize(
    ("usage", "complaint"),
    [
        ({"completion_tokens": 127}, "127 output tokens"),
        ({"prompt_tokens": 15}, "15 prompt tokens"),
        ({"prompt_tokens_details": {"cached_tokens": 15}}, "15 tokens from its cache"),
    ],
)
async def test_work_that_was_not_done_gives_no_figure(server, usage, complaint):
    server.usage = usage
    with pytest.raises(BenchmarkError, match=complaint):
        await run(generation.decode, server.target())


@pytest.mark.parametrize("workload", [generation.batch, generation.saas])
async def test_refusals_give_no_figure(server, workload):
    server.status = 429
    with pytest.raises(ExceptionGroup) as raised:
        await run(workload, server.target(isolation="salts"))
    assert raised.group_contains(BenchmarkError, match="429")


async def test_a_server_that_ignores_salts_does_not_pass_for_isolated(server):
    server.usage = {"prompt_tokens_details": {"cached_tokens": 1024}}
    with pytest.raises(ExceptionGroup) as raised:
        await run(generation.saas, server.target(isolation="salts"))
    assert raised.group_contains(BenchmarkError, match="ignores cache_salt")


@pytest.mark.parametrize(
    ("isolation", "keys", "salts"), [("keys", [2] * 16, [2] * 16), ("salts", [32], [2] * 16)]
)
async def test_saas_tenants_are_apart_and_new_in_each_run(server, isolation, keys, salts):
    target = server.target(keys=KEYS, isolation=isolation)
    await run(generation.saas, target)
    assert list(Counter(request["key"] for request in server.requests).values()) == keys
    assert list(Counter(request["cache_salt"] for request in server.requests).values()) == salts
    await run(generation.saas, target)
    assert len({request["cache_salt"] for request in server.requests}) == 32


async def test_a_shared_cache_is_warmed_with_the_prefix_that_the_config_declares(server, tmp_path):
    config = tmp_path / "partywall.yaml"
    printer = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "benchmarks", "config", "--pooling", stdout=subprocess.PIPE
    )
    config.write_bytes((await printer.communicate())[0])
    declared = load_config(config).models[0].shared_prefixes[0].tokens

    await run(generation.saas, server.target())
    assert len(server.requests) == 1 + 32
    assert all(request["prompt"][:-48] == declared for request in server.requests)
    assert not any("cache_salt" in request for request in server.requests)


async def test_fairness_shows_a_server_that_serves_in_order_of_arrival(server):
    slowdown = await run(fairness.flooded, server.target(keys=KEYS, isolation="keys"), output_tokens=16)
    keys = [request["key"] for request in server.requests]
    assert keys.count("Bearer key-1") >= fairness.FLOOD_REQUESTS * fairness.PROBES
    assert slowdown > 2


async def test_scaling_sends_ten_times_the_load(server):
    target = server.target(keys=KEYS, isolation="keys", pid=os.getpid())
    points = await scaling(target, ["tenants", "prompt"], runs=1, seed=1)
    assert [point.size for point in points] == [16, 160, 800, 8000]
    assert len({request["key"] for request in server.requests}) == 160
    assert len(server.requests[-1]["prompt"]) == 8000
    assert all(point.peak_mb > 10 for point in points)


async def test_scaling_with_too_few_keys_stops_before_it_measures(server):
    target = server.target(keys=KEYS[:16], isolation="keys", pid=os.getpid())
    with pytest.raises(BenchmarkError, match="has 16 keys, and this needs at least 160"):
        await scaling(target, ["queue", "tenants"], runs=1, seed=1)
    assert not server.requests


async def test_other_servers_pause_with_their_workers_and_resume_after_a_failure():
    async def until_stopped(expected):
        async with asyncio.timeout(30):
            while [p.status() == psutil.STATUS_STOPPED for p in processes] != expected:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def fail_while_paused():
        with others_paused(targets[0], targets):
            await until_stopped([False, False, True, True])
            raise BenchmarkError

    shells, targets = [], []
    for name in "ab":
        shell = await asyncio.create_subprocess_shell("sleep 120 & echo; wait", stdout=subprocess.PIPE)
        await shell.stdout.readline()
        shells.append(shell)
        targets.append(Target(name, pid=shell.pid))
    processes = [process for target in targets for process in target.processes()]
    try:
        with pytest.raises(BenchmarkError):
            await fail_while_paused()
        await until_stopped([False] * 4)
    finally:
        for process in processes:
            process.kill()
        for shell in shells:
            await shell.communicate()


def test_cpu_time_of_another_program_counts_as_noise():
    before = foreign_cpu_seconds(Target("onnxruntime"))
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert foreign_cpu_seconds(Target("onnxruntime")) - before > 0.25


def test_a_target_reads_its_keys_and_keeps_them_out_of_its_repr(tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbfsecret-1\r\n\r\nsecret-2\r\n")
    target = parse_target(f"ours=http://127.0.0.1:1/v1/,keys={keys},pid=7,only=saas+batch")
    assert target == Target(
        "ours", "http://127.0.0.1:1", ("secret-1", "secret-2"), "keys", 7, ("saas", "batch")
    )
    assert "secret" not in repr(target)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("vllm", "neither NAME=URL"),
        ("a=http://127.0.0.1:1,salt=1", "unknown option salt"),
        ("a=http://127.0.0.1:1,isolation=none", "isolation is one of"),
        ("a=http://127.0.0.1:1,keys=missing.txt", "missing.txt"),
    ],
)
def test_a_mistaken_target_is_named(text, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        parse_target(text)


async def test_the_command_saves_what_it_prints(server, tmp_path):
    saved = tmp_path / "decode.json"
    targets = [f"--target={name}={server.url}/{name}" for name in ("ours", "theirs")]
    command = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "benchmarks", "compare", "decode", *targets, "--runs=1", f"--json={saved}"],
        stdout=subprocess.PIPE,
    )
    table = (await command.communicate())[0].decode()
    report = json.loads(saved.read_text())
    [ours], [theirs] = report["comparisons"][0]["samples"].values()
    assert table.splitlines()[-1].split("|")[-2].strip() == f"{ours / theirs:.2f}"
    assert report["hardware"]["cores"] >= 1
