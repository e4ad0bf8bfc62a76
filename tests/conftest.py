import pytest
from hypothesis import settings

from tests.checkpoints import write_decoder
from tests.server import CHAT_MODEL, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    """The real chat model, named `chat`, with a window of 2,048. Tests must leave its tenants as they are."""
    config = {"models": [{"name": "chat", "source": CHAT_MODEL, "max_model_len": 2048}]}
    with Server(tmp_path_factory.mktemp("chat"), config) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A folder with a random two-layer Llama that has one token for each byte, and a window of 512."""
    folder = tmp_path_factory.mktemp("tiny")
    write_decoder(folder)
    return folder
