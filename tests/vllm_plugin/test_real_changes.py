"""Live prefixes and pauses, on a real vLLM with the plug-in and a tiny random model, behind the gateway."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.server import wait_for
from tests.vllm_plugin.models import WINDOW
from tests.vllm_plugin.replica import Replica, cached
from tests.vllm_plugin.test_real_kinds import model_entry, text

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

SECRET = "0123456789abcdef" * 2
SIGNED = {"kind": "vllm", "urls": ["http://127.0.0.1:1"], "prefix_secret_env": "PREFIX_SECRET"}
LENGTH = 800  # a token for each letter

_scopes = itertools.count()


def add(gateway, name, letter, *options):
    file = gateway.folder / f"{name}.txt"
    file.write_text(letter * LENGTH)
    return gateway.cli("prefix", "add", name, "--model", "chat", "--file", file, *options, check=False)


def hit(gateway, letter, tenant="acme"):
    """Of a scope that was never used."""
    body = {
        "model": "chat",
        "prompt": letter * LENGTH + "?",
        "max_tokens": 1,
        "cache_salt": str(next(_scopes)),
    }
    return cached(gateway.post("/v1/completions", body, tenant).raise_for_status().json())


def start(folder, kind, blocks, **settings):
    model = model_entry(folder, kind, upstream=SIGNED, **settings)
    flags = ["--dtype", "float32" if kind == "full" else "bfloat16", "--block-size", 128]
    return Replica(folder, model, *flags, blocks=blocks, PREFIX_SECRET=SECRET)


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_prefixes_change_live(kind, tmp_path):
    for name in ("first", "stranger"):
        (tmp_path / name).mkdir()
    with (
        start(tmp_path, kind, 100, pinned_tokens=1024) as replica,
        replica.gateway(tmp_path / "first", {"pinned_tokens": 4096}, PREFIX_SECRET=SECRET) as gateway,
    ):
        page = replica.status()["page_size"]
        shared = LENGTH // page * page
        private = {"model": "chat", "prompt": text("private", 600), "max_tokens": 1}
        gateway.post("/v1/completions", private, "globex").raise_for_status()

        assert add(gateway, "support", "a").returncode == 0
        assert [hit(gateway, "a", tenant) for tenant in ("acme", "globex")] == [shared, shared]
        assert add(gateway, "support", "b", "--replace", "--audience", "acme").returncode == 0
        assert [hit(gateway, "a"), hit(gateway, "b"), hit(gateway, "b", "globex")] == [0, shared, 0]

        add(gateway, "more", "c")
        assert f"take {2 * shared} tokens in pages of {page}, and the replica has room" in gateway.output
        assert [hit(gateway, "b"), hit(gateway, "c")] == [shared, 0]
        gateway.cli("prefix", "remove", "more")
        assert cached(gateway.post("/v1/completions", private, "globex").json()) > 0 or kind == "hybrid"

        with replica.gateway(tmp_path / "stranger", PREFIX_SECRET="x" * 32) as stranger:
            add(stranger, "forged", "d")
            assert "the signature is wrong" in stranger.output
            assert [hit(gateway, "b"), hit(gateway, "d")] == [shared, 0]

        replica.restart()
        wait_for(lambda: gateway.post("/v1/completions", private).status_code == 200, 300)
        assert hit(gateway, "b") == shared

        gateway.cli("prefix", "remove", "support")
        assert (hit(gateway, "b"), replica.status()["pinned"]) == (0, 0)
        assert SECRET not in replica.output + gateway.output


def test_a_third_tenant_is_served_while_two_fill_the_working_area(tmp_path):
    with (
        start(tmp_path, "full", 4 * WINDOW // 128) as replica,
        replica.gateway(tmp_path, PREFIX_SECRET=SECRET) as gateway,
    ):
        gateway.keys["initech"] = re.search(r"pw\S{20,}", gateway.cli("tenant", "add", "initech").stdout)[0]
        short = {"model": "chat", "prompt": text("short", 128), "max_tokens": 8}
        wait_for(lambda: gateway.post("/v1/completions", short, "initech").status_code == 200)
        long = {"model": "chat", "prompt": text("long", 300), "max_tokens": WINDOW - 300, "temperature": 0}
        long |= {"ignore_eos": True, "logprobs": 1, "stream": True, "stream_options": {"include_usage": True}}
        events = {"acme": [], "globex": []}

        def read(tenant):
            with gateway.http.stream(
                "POST", "/v1/completions", json=long, headers=gateway.auth(tenant)
            ) as reply:
                for line in reply.iter_lines():
                    if line.startswith("data: {"):
                        events[tenant].append(json.loads(line[6:]))

        with ThreadPoolExecutor() as threads:
            readers = [threads.submit(read, tenant) for tenant in events]
            wait_for(lambda: all(events.values()), 120)
            gateway.post("/v1/completions", short, "initech").raise_for_status()
            assert not any(reader.done() for reader in readers)
        metrics = httpx.get(f"{replica.url}/metrics", trust_env=False).text
        assert re.search(r"^vllm:num_preemptions_total\S* 1\.0", metrics, re.MULTILINE)

        # A request with a grammar joins its line only later.
        formed = replica.complete(None, [5], max_tokens=8, structured_outputs={"choice": ["yes", "no"]})
        assert formed["choices"][0]["text"] in ("yes", "no")

        # One of the two was paused, and nothing tells which.
        first, second = (
            [value for event in each[:-1] for value in event["choices"][0]["logprobs"]["token_logprobs"]]
            for each in events.values()
        )
        assert first[:400] == pytest.approx(second[:400], abs=1e-3)
        assert events["acme"][-1]["usage"] == events["globex"][-1]["usage"]
        again = [
            gateway.post(
                "/v1/completions", long | {"max_tokens": 1, "stream": False, "stream_options": None}, name
            )
            for name in events
        ]
        assert [cached(reply.json()) for reply in again] == [256, 256]
