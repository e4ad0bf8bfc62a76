import pytest

from tests.support.encoders import REAL
from tests.support.server import CHAT_MODEL, Server


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny):
    models = [{"name": name, "source": str(source)} for name, source in (REAL | tiny).items()]
    models += [
        {"name": "chat", "source": CHAT_MODEL, "max_model_len": 256, "kv_cache_tokens": 1024},
        {"name": "small-batches", "source": REAL["minilm"], "max_batch_tokens": 64, "truncate": True},
        *({"name": name, "source": REAL["minilm"], "quantize": name} for name in ("int16", "int8", "int4")),
    ]
    with Server(tmp_path_factory.mktemp("pooling"), {"models": models}) as server:
        yield server
