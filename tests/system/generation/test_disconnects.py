"""A client that goes away frees its work, wherever that work is."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.operated import Operated
from tests.support.server import CHAT_MODEL, wait_for

ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "n": 2}
LONG_PROMPT = {"prompt": list(range(1000, 5000)), "max_tokens": 8, "n": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its working area holds one context, so a request's second choice has to wait."""
    model = {"source": CHAT_MODEL, "max_model_len": 4096, "kv_cache_tokens": 4096}
    with Operated(tmp_path_factory.mktemp("disconnects"), {"models": [model]}) as server:
        yield server


def send(server, tenant, body):
    content, url = json.dumps(body), urlsplit(server.url)
    connection = socket.create_connection((url.hostname, url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.keys[tenant]}\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def load(server):
    return [server.metric(name) for name in ("num_requests_running", "num_requests_waiting")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [ENDLESS, LONG_PROMPT], ids=["decoding", "in prefill"])
def test_every_child_ends_and_no_page_is_held(server, body, stream):
    tenant = f"t{len(server.keys)}"
    server.add(tenant)
    wait_for(lambda: server.http.get("/v1/models", headers=server.auth(tenant)).status_code == 200)

    with send(server, tenant, body | {"stream": stream}):
        wait_for(lambda: load(server) == [1, 1])
        with send(server, "globex", body | {"stream": stream}):
            wait_for(lambda: sum(load(server)) == 4)
        wait_for(lambda: load(server) == [1, 1])
        assert server.metric("kv_cache_in_use_tokens") > 0
    wait_for(lambda: load(server) == [0, 0])

    assert server.metric("kv_cache_in_use_tokens") == 0
    (record,) = server.usage(tenant, 1)
    assert record["outcome"] == "aborted"
    assert server.post("/v1/completions", {"prompt": "Still here", "max_tokens": 2}).status_code == 200
