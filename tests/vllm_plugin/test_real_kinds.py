"""A tiny random model of each kind of attention, on a real vLLM with the plug-in, behind the gateway."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.decoders import VOCABULARY
from tests.support.engines import audit
from tests.vllm_plugin.models import WINDOW, write_model
from tests.vllm_plugin.replica import Replica, cached, command, environment, kept_promises
from tests.vllm_plugin.scenarios import salt

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

BLOCKS = 100


@dataclass(frozen=True)
class Case:
    kind: str
    promises: str
    dtype: str = "float32"
    flags: tuple[str, ...] = ()


CASES = {
    "sliding": Case("sliding", "P1 P2 P4 P5 P6"),
    "sliding-in-groups": Case("sliding", "P1 P5 P6", flags=("--no-disable-hybrid-kv-cache-manager",)),
    # The CPU worker of 0.32 zeroes only full-attention layers, and the read-back must notice.
    "all-sliding": Case("all-sliding", "P1 P2 P5 P6"),
    "mixed-heads": Case("mixed-heads", "P1 P2 P5 P6"),
    "borrowed-keys": Case("borrowed-keys", "P1 P5 P6"),
    "mla": Case("mla", "P1 P2 P4 P5 P6", "bfloat16"),
    "hybrid": Case("hybrid", "P1 P5 P6", "bfloat16"),
}


def text(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


PREFIX = text("prefix", 800)


def model_entry(folder, kind, **more):
    source = str(write_model(folder / "model", kind))
    return {"name": "chat", "source": source, "max_model_len": WINDOW, **more}


def skip_unless_runnable(case):
    import torch

    if case.kind == "mla" and not torch.cpu._is_amx_tile_supported():
        pytest.skip("without AMX, vLLM's CPU build switches the prefix cache off for MLA")


@pytest.fixture(scope="class", params=CASES)
def case(request):
    skip_unless_runnable(CASES[request.param])
    return CASES[request.param]


@pytest.fixture(scope="class")
def replica(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replica")
    model = model_entry(folder, case.kind, shared_prefixes=[{"tokens": PREFIX}])
    with Replica(folder, model, "--dtype", case.dtype, "--block-size", 128, *case.flags, blocks=BLOCKS) as up:
        yield up


@pytest.fixture(scope="class")
def shared(replica):
    page = replica.status()["page_size"]
    assert len(PREFIX) >= 2 * page
    return len(PREFIX) // page * page


class TestKind:
    def test_the_prefix_outlasts_a_flood_and_gives_what_computing_it_gives(self, case, replica, shared):
        floods = [PREFIX + text(n, 1000) for n in range(BLOCKS // 4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda ids: replica.complete(salt("globex"), ids, max_tokens=3), floods))

        def scores(prompt, **fields):
            reply = replica.complete(None, prompt, logprobs=20, return_tokens_as_token_ids=True, **fields)
            return cached(reply), reply["choices"][0]["logprobs"]["top_logprobs"][0]

        def distance(ours, theirs):
            return max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys())

        # A short tail, so that the answer depends on the pinned window or state.
        prompt = PREFIX[:shared] + text("tail", 2)
        (hit, warm), (no_hit, cold) = scores(prompt), scores(prompt, prompt_logprobs=0)
        _, unrelated = scores(text("other", shared - 8) + prompt[-10:])
        tolerance = 1e-3 if case.dtype == "float32" else 0.06
        assert (hit, no_hit) == (shared, 0)
        assert distance(warm, cold) < tolerance < distance(warm, unrelated)

    def test_the_gateway_reports_what_holds_and_its_audit_is_clean(self, case, replica, shared, tmp_path):
        with replica.gateway(tmp_path) as gateway:
            assert kept_promises(gateway) == case.promises.split()
            body = {"model": "chat", "prompt": PREFIX + text("private", 600), "max_tokens": 2}
            acme, again, globex = (
                cached(gateway.post("/v1/completions", body, tenant).raise_for_status().json())
                for tenant in ("acme", "acme", "globex")
            )
            assert acme == globex == shared < again
            assert audit(gateway.url, *gateway.keys.values(), "--route", "chat") == "no-leak-found"


AS_UNTESTED_RELEASE = """
import sys, types
sys.modules["vllm._version"] = types.SimpleNamespace(__version__="0.99.0", __version_tuple__=(0, 99, 0))
"""


@pytest.mark.parametrize(
    ("name", "untested", "verdicts", "status"),
    [
        ("sliding", True, ["P1 holds", "P2 holds", "P4 holds", "P6 holds"], 0),
        ("all-sliding", False, ["P1 holds", "P2 holds", "P4 FAILS", "P6 holds"], 1),
        ("hybrid", True, ["P1 holds", "P2 not offered", "P4 not offered", "P6 holds"], 0),
    ],
)
def test_the_operators_check(name, untested, verdicts, status, tmp_path):
    """Also shows that a rehearsal passes on a real model's cache, and leaves the replica sound."""
    case = CASES[name]
    (tmp_path / "sitecustomize.py").write_text(AS_UNTESTED_RELEASE if untested else "")
    flags = ["--dtype", case.dtype, "--port", "1"]
    arguments = command(
        tmp_path, model_entry(tmp_path, case.kind), *flags, blocks=BLOCKS, options=["--check"]
    )
    env = environment(PYTHONPATH=str(tmp_path))
    done = subprocess.run(arguments, env=env, capture_output=True, text=True)
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == verdicts, done.stderr[-4000:]
    assert done.returncode == status
    assert ("vLLM 0.99.0 was not tested, but passed a rehearsal" in done.stderr) == untested
