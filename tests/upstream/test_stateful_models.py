"""Sliding-window and hybrid models on real, stock vLLM, whose cache resumes only near a prompt's end."""

import json
import shutil

import pytest

from partywall.core.errors import SetupError
from partywall.upstream import vllm as dialect
from partywall.upstream.driver import Driver
from tests.support.driving import ask
from tests.support.engines import audit, vllm
from tests.support.server import Server
from tests.support.stateful import write_stateful

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

WINDOW = 2048
FLAGS = {
    "sliding": ["--block-size", 32],  # the CPU build's smallest, and so the nearest to a GPU's 16
    "hybrid": ["--dtype", "bfloat16"],  # its CPU kernels take nothing else
}


@pytest.fixture(scope="module", params=FLAGS)
def stock(request, tmp_path_factory):
    folder = write_stateful(tmp_path_factory.mktemp(request.param), request.param)
    flags = ["--max-model-len", WINDOW, "--enable-prompt-tokens-details", *FLAGS[request.param]]
    with vllm(folder, folder, *flags) as engine:
        engine.folder = folder
        yield engine


@pytest.mark.parametrize("hides_block_size", [False, True])
async def test_it_is_verified_and_a_dropped_salt_is_seen(hides_block_size, stock, gateway, monkeypatch):
    if hides_block_size:
        monkeypatch.setattr(dialect, "_read_metrics", lambda page: ({}, None))
    backend = await gateway(stock, health_interval=60)
    assert backend.promises == {"P1", "P5"}
    prompt = list(range(1000 + hides_block_size, 2500))
    first, _, third, other = [
        (await ask(backend, name, prompt, 1)).cached for name in ("acme", "acme", "acme", "globex")
    ]
    assert first == other == 0 < third

    monkeypatch.setattr(Driver, "_salt", lambda *_: None)
    with pytest.raises(SetupError, match="another's cache"):
        await gateway(stock, health_interval=60, serve_inconclusive=True)


def test_the_audit_finds_the_leak_without_the_gateway_and_none_through_it(stock, tmp_path):
    # The gateway's copy says as little as Gemma 3's config does, and less than the replica serves.
    source = shutil.copytree(stock.folder, tmp_path / "source")
    (source / "config.json").write_text(json.dumps({"text_config": {"max_position_embeddings": WINDOW // 4}}))
    model = {"name": "chat", "source": str(source), "upstream": {"kind": "vllm", "urls": [stock.url]}}
    with Server(tmp_path, {"models": [model]}) as server:
        body = {"model": "chat", "prompt": [500] * (WINDOW - 1), "max_tokens": 1}
        assert server.post("/v1/completions", body).json()["usage"]["total_tokens"] == WINDOW
        assert audit(server.url, *server.keys.values(), "--route", "chat") == "no-leak-found"
    assert audit(stock.url, "one", "another", "--route", "chat") == "leak"
