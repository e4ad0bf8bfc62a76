import json

import pytest

from tests.support.decoders import write_decoder
from tests.support.server import Server, partywall


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("tiny")
    # The audit's random words vary in length. In this window none of its sizes is near the edge.
    write_decoder(checkpoint, max_position_embeddings=1024)
    config = {"models": [{"name": "tiny", "source": str(checkpoint)}]}
    with Server(tmp_path_factory.mktemp("audited"), config) as server:
        yield server


def audit(server, key_a, key_b, *options):
    done = partywall("audit", server.url, "--key-a", key_a, "--key-b", key_b, *options, "--json", check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_two_tenants_pass_every_check(server):
    code, report = audit(server, server.keys["acme"], server.keys["globex"], "--samples", 90)
    assert (code, report["verdict"]) == (0, "no-leak-found")
    others = {(check["name"], check["status"]) for check in report["checks"] if check["status"] != "pass"}
    # A schema constrains this model's reply, and doesn't enter its prompt.
    assert others == {("cache-sharing-schema", "skipped"), ("eviction", "skipped")}
    shared = [check["route"] for check in report["checks"] if check["name"] == "cache-sharing"]
    assert shared == ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


def test_two_keys_of_one_tenant_are_a_leak(server):
    second_key = server.cli("key", "add", "acme").stdout.strip()
    code, report = audit(server, server.keys["acme"], second_key, "--samples", 24, "--route", "messages")
    assert (code, report["verdict"]) == (1, "leak")
