from contextlib import closing

import pytest

from tests.support.operated import Operated, Relay
from tests.support.server import CHAT_MODEL


@pytest.fixture(scope="session")
def upstream():
    with closing(Relay()) as relay:
        yield relay


@pytest.fixture
def relay(upstream):
    yield upstream
    upstream.release()
    upstream.engine.faults.clear()


@pytest.fixture(scope="session")
def server(tmp_path_factory, upstream):
    """`chat` and `embed` on the embedded engine, and `relay` on an upstream. Tests make their own tenants."""
    prefixes = [
        {"tokens": list(range(100, 132)), "audience": ["doomed"]},
        {"tokens": list(range(200, 216)), "audience": ["doomed", "bystander"]},
    ]
    chat = {"name": "chat", "source": CHAT_MODEL, "max_model_len": 2048, "kv_cache_tokens": 32768}
    embed = {"name": "embed", "source": "sentence-transformers/all-MiniLM-L6-v2"}
    price = {"input": 2000, "cached": 500, "cache_write": 3000, "output": 10_000}
    models = [
        {**chat, "shared_prefixes": prefixes, "pinned_tokens": 256, "price": price},
        embed,
        upstream.model,
    ]
    config = {"models": models, "tenant_queue": 2, "monitor": {"throttle_rpm": 1}}
    with Operated(tmp_path_factory.mktemp("operated"), config) as server:
        yield server
