"""Changes to tenants and keys, reaching a server that is running."""

import json

from partywall.tenancy.keys import id_of
from tests.support.operated import error_code, last_event
from tests.support.server import wait_for

PROMPT = list(range(3000, 3040))


def cached(server, tenant, prompt=PROMPT, **fields):
    reply = server.ask(tenant, model="chat", prompt=prompt, max_tokens=1, **fields).raise_for_status()
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_new_key_works_at_once_and_rotation_forgets(server):
    server.add("rotating")
    assert [cached(server, "rotating") for _ in range(2)] == [0, 32]
    server.admin.post("/admin/tenants/rotating/rotate-scope").raise_for_status()
    assert [cached(server, "rotating") for _ in range(2)] == [0, 32]
    server.admin.patch(
        "/admin/tenants/rotating", json={"cache_tokens": 0, "models": ["chat"]}
    ).raise_for_status()
    assert [cached(server, "rotating") for _ in range(2)] == [0, 0]
    assert server.ask("rotating").status_code == 404


def test_a_service_key_is_the_tenant_that_it_names(server):
    server.add("customer")
    server.keys["service"] = server.store.add_key(None, kind="service")
    acting = {"x-partywall-tenant": "customer"}
    assert [cached(server, "customer"), cached(server, "service", headers=acting)] == [0, 32]
    assert [server.ask("service").status_code, server.ask("acme", acting).status_code] == [403, 403]
    twice = [*server.auth("service").items(), ("x-partywall-tenant", "acme"), *acting.items()]
    assert server.http.get("/v1/models", headers=twice).status_code == 403
    assert server.usage("customer", 2)[1]["key_id"] == id_of(server.keys["service"])


def test_suspension_and_revocation_end_only_their_own_requests(server, relay):
    server.add("late-payer")
    server.keys["leaked"] = server.store.add_key("acme")
    relay.hold()
    suspended, revoked, spared = (server.stream(name) for name in ("late-payer", "leaked", "acme"))
    server.store.suspend("late-payer")
    server.store.revoke_key(server.keys["leaked"])
    assert [error_code(suspended), error_code(revoked)] == ["tenant_suspended", "invalid_api_key"]
    wait_for(lambda: relay.engine.active == 1)
    relay.release()
    assert last_event(spared) == "[DONE]"
    assert [server.ask(name).status_code for name in ("late-payer", "leaked")] == [403, 401]
    assert server.http.get("/v1/models", headers=server.auth("late-payer")).status_code == 403
    assert server.usage("late-payer", 1)[0]["outcome"] == "aborted"
    server.store.resume("late-payer")
    wait_for(lambda: server.ask("late-payer").is_success)


def test_erasure_zeroes_what_was_the_tenants_alone(server):
    server.add("doomed")
    server.add("bystander")
    assert cached(server, "doomed", [*range(100, 132), *PROMPT]) == 32
    assert cached(server, "bystander", [*range(200, 216), *PROMPT]) == 16
    running = server.stream("doomed", model="chat", max_tokens=2000, ignore_eos=True)

    receipt = json.loads(server.cli("tenant", "erase", "doomed", "--yes", "--json").stdout)
    assert receipt["confirmed"]
    assert "requests ended: 1" in str(receipt["erased"])
    assert "model chat: zeroed its cached pages and the shared prefixes left with no audience (1)" in str(
        receipt["erased"]
    )
    assert ["model relay" in line for line in receipt["unreachable"]] == [True]
    assert receipt["config_entries"] == [
        "delete shared_prefixes[0] of model chat",
        "remove doomed from the audience of shared_prefixes[1] of model chat",
    ]
    assert error_code(running) == "unknown_tenant"
    assert server.ask("doomed").status_code == 401
    sizes = {"pinned": {}, "in_use": {}, "retained": {"tenant": "doomed"}}
    assert [server.metric(f"kv_cache_{name}_tokens", **labels) for name, labels in sizes.items()] == [
        16,
        0,
        0,
    ]
    assert cached(server, "bystander", [*range(200, 216), *PROMPT]) == 48
    assert [record["outcome"] for record in server.usage("doomed", 2)] == ["completed", "aborted"]
