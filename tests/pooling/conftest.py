from contextlib import closing

import pytest

from partywall.cli._models import ModelLoader
from partywall.config.models import ModelConfig
from tests.pooling.checkpoints import REAL, make_tiny
from tests.server import CHAT_MODEL, Server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny):
    models = [{"name": name, "source": str(source)} for name, source in (REAL | tiny).items()]
    models += [
        {"name": "chat", "source": CHAT_MODEL, "max_model_len": 256, "kv_cache_tokens": 1024},
        {"name": "small-batches", "source": REAL["minilm"], "max_batch_tokens": 64, "truncate": True},
        {"name": "int8", "source": REAL["minilm"], "quantize": "int8"},
    ]
    with Server(tmp_path_factory.mktemp("pooling"), {"models": models}) as server:
        yield server


@pytest.fixture
def load():
    """Loads a model in this process, where a test can reach its lane."""
    with closing(ModelLoader(store=None, threads=2, alert=print)) as loader:
        yield lambda source, **settings: loader.load(ModelConfig(source=str(source), **settings))
