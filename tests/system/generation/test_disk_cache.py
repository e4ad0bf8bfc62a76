"""The disk tier of real servers that stop, are killed, and share a folder."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.operated import Operated
from tests.support.server import wait_for


@pytest.fixture
def config(tiny_checkpoint, tmp_path):
    model = {"name": "tiny", "source": str(tiny_checkpoint), "kv_cache_tokens": 1024}
    return {"models": [model], "disk_cache": {"path": str(tmp_path / "disk"), "size": "64MiB"}}


def ask(server, seed, tenant="acme"):
    """The logprobs, and the cached tokens."""
    body = {
        "prompt": [3 + seed % 250, 3 + seed // 250, *range(3, 203)],
        "max_tokens": 4,
        "logprobs": 3,
        "temperature": 0,
    }
    reply = server.post("/v1/completions", body, tenant).raise_for_status().json()
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_cache_outlasts_a_restart_and_a_second_server_leaves_it_alone(config, tmp_path):
    with Operated(tmp_path / "first", config) as server:
        keys, cold = server.keys, [ask(server, seed)[0] for seed in range(4)]
        with Operated(tmp_path / "second", config) as second:
            assert [ask(second, seed) for seed in range(4)] == [(logprobs, 0) for logprobs in cold]
            assert "another server has" in second.output
    with Operated(tmp_path / "first", config) as server:
        server.keys = keys
        assert [ask(server, seed) for seed in range(4)] == [(logprobs, 192) for logprobs in cold]
        assert ask(server, 0, "globex") == (cold[0], 0)


def test_a_kill_while_pages_are_written_loses_only_hits(config, tmp_path):
    cold = {}

    def keep_asking():
        with suppress(httpx.TransportError):
            for seed in range(10_000):
                cold[seed] = ask(server, seed)[0]

    with Operated(tmp_path / "server", config) as server, ThreadPoolExecutor() as threads:
        keys, asking = server.keys, threads.submit(keep_asking)
        wait_for(lambda: len(cold) > 20)
        server.process.kill()
        asking.result()
    with Operated(tmp_path / "server", config) as server:
        server.keys = keys
        again = {seed: ask(server, seed) for seed in cold}
    assert {seed: logprobs for seed, (logprobs, _) in again.items()} == cold
    assert again[0][1] == 192
