from contextlib import closing

import pytest
from hypothesis import settings

from partywall.tenancy.store import Store
from tests.support.decoders import write_decoder
from tests.support.encoders import make_tiny
from tests.support.engines import chat_gguf
from tests.support.families import byte_tokenizer
from tests.support.pooling_families import make_families
from tests.support.server import CHAT_MODEL, Server
from tests.support.services import postgresql, valkey_server  # noqa: F401

pytest.register_assert_rewrite("tests.system.upstreams.checks")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    """The real chat model, named `chat`, with a window of 2,048. Tests must leave its tenants as they are."""
    config = {"models": [{"name": "chat", "source": CHAT_MODEL, "max_model_len": 2048}]}
    with Server(tmp_path_factory.mktemp("chat"), config) as server:
        yield server


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """The real chat model, for llama.cpp."""
    path = chat_gguf(tmp_path_factory.mktemp("gguf"))
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A folder with a random two-layer Llama that has one token for each byte, and a window of 512."""
    folder = tmp_path_factory.mktemp("tiny")
    write_decoder(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny random encoders, by name."""
    return make_tiny(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """Folders of a tiny random checkpoint of each newer family that pools, by name."""
    return make_families(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """One token for each byte."""
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def store(tmp_path):
    with closing(Store.open(tmp_path / "data")) as store:
        yield store
