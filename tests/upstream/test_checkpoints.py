"""A checkpoint starts on an upstream whenever its engine serves it."""

import json
import shutil

import pytest

from partywall.backends import Backends
from partywall.checkpoint.hub import find_checkpoint
from partywall.config.server import ServerConfig
from partywall.core.errors import ContextLengthExceeded, SetupError, UpstreamFault
from partywall.server import Server
from partywall.serving.loading import load_model
from partywall.tenancy.store import Store
from tests.support.driving import CHAT_MODEL, ask
from tests.support.stand_in import REPLY

# As Gemma 3 4B's, which leaves its vocabulary and its window to the defaults of its class.
BY_DEFAULTS = {"eos_token_id": [2], "text_config": {"hidden_size": 2560, "sliding_window": 1024}}
STATED = {"vocab_size": 49152, "max_position_embeddings": 1024}


@pytest.fixture
async def serve(engine, tmp_path):
    """Starts a server with one model, whose config.json is given, and returns that model."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_checkpoint(CHAT_MODEL, weights=False).folder / name, tmp_path)
    store, servers = Store.open(tmp_path / "data"), []

    async def start(checkpoint, replica, **settings):
        (tmp_path / "config.json").write_text(json.dumps(checkpoint))
        upstream = {"kind": replica.kind, "urls": [replica.url]}
        config = ServerConfig(models=[{"source": str(tmp_path), "upstream": upstream, **settings}])
        servers.append(server := Server(config, store))
        model = load_model(config.models[0], Backends(store, None, server.tenancy.alert))
        await server.start([model])
        return model

    yield start
    for server in servers:
        await server.close()
    store.close()


async def test_a_config_that_relies_on_defaults_starts(engine, serve):
    replica = await engine("vllm")
    model = await serve(BY_DEFAULTS, replica)
    assert (model.limit, model.backend.capacity.vocab_size) == (2048, 49152)
    replica.faults = {"padding token"}
    assert (await ask(model.backend)).text == REPLY
    replica.faults = {"strange token"}
    with pytest.raises(UpstreamFault, match="doesn't have"):
        await ask(model.backend)


@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [
        ("vllm", {}, 2048),
        ("vllm", {"max_model_len": 1500}, 1500),
        ("vllm", {"max_model_len": 9000}, 2048),
        ("llama.cpp", {}, 1024),  # whose context may be set past the model's, with no extension
        ("llama.cpp", {"max_model_len": 2048}, 2048),
    ],
)
async def test_the_replicas_window_is_believed(kind, settings, limit, engine, serve):
    model = await serve(STATED, await engine(kind), **settings)
    assert model.limit == model.tokenizer.window == limit
    assert (await ask(model.backend, prompt=[500] * (limit - 32))).text == REPLY
    with pytest.raises(ContextLengthExceeded):
        await ask(model.backend, prompt=[500] * (limit - 31))


async def test_a_prefix_must_fit_the_replicas_window(engine, serve):
    with pytest.raises(SetupError, match="fill the window of 64"):
        await serve(STATED, await engine("vllm", window=64), shared_prefixes=[{"text": "wall " * 70}])
