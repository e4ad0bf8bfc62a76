import numpy as np
import pytest

from tests.support.encoders import REAL
from tests.support.server import CHAT_MODEL, Server

E5_SETTINGS = {
    "prompts": {"query": "query: ", "document": "passage: "},
    "default_prompt_name": "document",
    "matryoshka_dimensions": [128],
}


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny):
    models = [{"name": name, "source": str(source)} for name, source in (REAL | tiny).items()]
    models += [
        {"name": "chat", "source": CHAT_MODEL, "max_model_len": 256, "kv_cache_tokens": 1024},
        {"name": "small-batches", "source": REAL["minilm"], "max_batch_tokens": 64, "truncate": True},
        {"name": "team/e5", "source": REAL["e5"], **E5_SETTINGS},
        *({"name": name, "source": REAL["minilm"], "quantize": name} for name in ("int16", "int8", "int4")),
    ]
    with Server(tmp_path_factory.mktemp("pooling"), {"models": models}) as server:
        yield server


@pytest.fixture
def within(record_property):
    def check(ours, theirs, tolerance):
        assert np.shape(ours) == np.shape(theirs)
        error = float(np.abs(np.asarray(ours) - np.asarray(theirs)).max())
        record_property("largest_error", error)
        assert error <= tolerance

    return check
