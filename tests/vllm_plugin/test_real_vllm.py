"""The plug-in in a real vLLM on the CPU, with a real model."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from partywall.checkpoint.hub import find_checkpoint
from partywall.core.prefixes import SharedPrefix
from tests.vllm_plugin import scenarios
from tests.vllm_plugin.replica import Replica, cached, command, environment

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 128
POOL = 24  # pages: 3 pinned, 10 for work, and 3 for each of 3 tenants
FLAGS = ("--dtype", "float32", "--block-size", str(PAGE))
WORKERS = "tests.vllm_plugin.inspected_worker"


def text(seed, pages, extra=0):
    return scenarios.text(seed, pages, extra, PAGE)


COMMON = text("common", 2)
ACME_ONLY = COMMON + text("acme", 1)


def salt(name, **narrowing):
    return scenarios.salt(name, prefixes=[SharedPrefix((), frozenset({"acme"}))], **narrowing)


def model():
    prefixes = [{"tokens": COMMON}, {"tokens": ACME_ONLY, "audience": ["acme"]}]
    source = str(find_checkpoint(MODEL).folder)
    return {"name": "chat", "source": source, "max_model_len": 6 * PAGE, "shared_prefixes": prefixes}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def complete(folder):
    flags = [*FLAGS, "--worker-cls", f"{WORKERS}.InspectedWorker"]
    with Replica(folder, model(), *flags, blocks=POOL, PAGE_REPORT=str(folder / "page.json")) as replica:
        yield replica.complete


def test_a_worker_that_skips_the_zeroing_costs_p4_and_nothing_else(tmp_path):
    flags = [*FLAGS, "--worker-cls", f"{WORKERS}.ForgetfulWorker"]
    with Replica(tmp_path, model(), *flags, blocks=POOL) as replica:
        status = replica.status()
        assert status["promises"] == ["P2", "P6"]
        assert status["zeroing"] == "worker 0: a reused page kept its contents in 30 of 30 layers"
        assert cached(replica.complete(salt("globex"), [*COMMON, 1])) == 2 * PAGE


def test_a_worker_that_fails_in_the_plugins_own_request_stops_the_replica(tmp_path):
    flags = [*FLAGS, "--port", "0", "--worker-cls", f"{WORKERS}.CrashingWorker"]
    arguments = command(tmp_path, model(), *flags, blocks=POOL)
    result = subprocess.run(arguments, env=environment(), capture_output=True, text=True)
    assert "out of memory" in result.stdout + result.stderr
    assert result.returncode != 0


def test_a_kv_connector_is_refused_in_the_last_line(tmp_path):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    arguments = command(
        tmp_path, model(), "--port", "0", "--kv-transfer-config", json.dumps(connector), blocks=POOL
    )
    result = subprocess.run(arguments, env=environment(), capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("error: the plug-in does not support a KV connector")
    assert result.returncode == 2


def test_the_first_request_of_a_new_tenant_hits_the_prefixes_that_it_may_read(complete):
    assert cached(complete(salt("initech"), [*ACME_ONLY, 1])) == 2 * PAGE
    assert cached(complete(salt("acme"), [*ACME_ONLY, 1])) == 3 * PAGE


def test_private_tails_never_cross(complete):
    prompt = COMMON + text("tail", 1, 1)
    salts = [salt("acme"), salt("globex"), salt("acme", cache_salt="x"), None, None, "ab" * 32, "ab" * 32]
    assert [cached(complete(each, prompt)) for each in salts] == [2 * PAGE] * len(salts)
    assert cached(complete(salt("acme"), prompt)) == 3 * PAGE


def test_shared_pages_give_the_answer_that_computing_them_gives(complete):
    prompt = COMMON + text("question", 0, 9)
    warm = complete(salt("globex"), prompt, max_tokens=4, logprobs=1)
    cold = complete(salt("globex"), prompt, max_tokens=4, logprobs=1, prompt_logprobs=0)
    assert (cached(warm), cached(cold)) == (2 * PAGE, 0)
    warm, cold = (reply["choices"][0]["logprobs"] for reply in (warm, cold))
    assert warm["tokens"] == cold["tokens"]
    assert warm["token_logprobs"] == pytest.approx(cold["token_logprobs"], abs=1e-3)


def test_a_flood_larger_than_the_pool_evicts_nothing_of_another_tenant(complete):
    prompt = COMMON + text("kept", 2, 1)
    complete(salt("acme"), prompt)
    floods = [text(n, 3, 1) for n in range(POOL // 3)]
    with ThreadPoolExecutor(len(floods)) as threads:
        list(threads.map(lambda ids: complete(salt("globex"), ids), floods))
    assert cached(complete(salt("acme"), prompt)) == 4 * PAGE
    assert cached(complete(salt("initech"), prompt)) == 2 * PAGE


def test_a_page_is_zeroed_before_it_is_used_again(complete, folder):
    complete(None, text("secret", 1))
    complete(salt("globex"), [1])
    report = json.loads((folder / "page.json").read_text())
    assert report["before"] > 0.99
    assert 0 < report["after"] <= 1 / PAGE  # only the new token
    assert report["zeroer"]


def test_a_gateway_can_ask_what_holds(complete):
    assert not complete(None, [0]).get("kv_transfer_params")
    status = complete(None, [0], vllm_xargs={"partywall": "status"})["kv_transfer_params"]["partywall"]
    assert status["promises"] == ["P2", "P4", "P6"]
    assert (status["page_size"], status["pool"], status["pinned"]) == (PAGE, POOL * PAGE, 3 * PAGE)
