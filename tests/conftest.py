import pytest
from hypothesis import settings

from tests.server import CHAT_MODEL, Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    """The real chat model, named `chat`, with a window of 2,048. Tests must leave its tenants as they are."""
    config = {"models": [{"name": "chat", "source": CHAT_MODEL, "max_model_len": 2048}]}
    with Server(tmp_path_factory.mktemp("chat"), config) as server:
        yield server
