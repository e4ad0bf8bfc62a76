import pytest

from examples.rag import CHAT, EMBED, RERANK
from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    chat = {"source": CHAT, "kv_cache_tokens": 32768}
    with Server(
        tmp_path_factory.mktemp("clients"), {"models": [chat, {"source": EMBED}, {"source": RERANK}]}
    ) as server:
        yield server
