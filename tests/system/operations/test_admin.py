"""The admin port: its credential and its API."""

import httpx
import pytest

from partywall.http.admin import app
from partywall.tenancy.keys import id_of
from partywall.tenancy.usage import UsageRecord
from tests.support.records import write_records

ROUTES = [(method, path.format(name="acme")) for path, methods in app.ROUTES.items() for method in methods]


def test_every_route_needs_the_admin_ports_own_key(server):
    viewer = server.store.add_key(None, kind="viewer")
    service = server.store.add_key(None, kind="service")
    with httpx.Client(base_url=server.admin_url) as client:
        for method, path in ROUTES:

            def status(key, method=method, path=path):
                return client.request(method, path, headers={"Authorization": f"Bearer {key}"}).status_code

            assert (
                client.request(method, path).status_code
                == status(server.keys["acme"])
                == status(service)
                == 401
            )
            assert status(viewer) == (200 if method == "GET" else 403)
            as_a_browser = client.request(method, path, auth=("", server.admin_key))
            assert as_a_browser.status_code == (200 if method == "GET" else 401)
    assert {server.http.request(*route, headers=server.auth()).status_code for route in ROUTES} == {404}
    assert server.ask("acme", {"Authorization": f"Bearer {server.admin_key}"}).status_code == 401


def test_a_tenants_whole_life_through_the_api(server):
    admin = server.admin
    made = admin.post("/admin/tenants", json={"name": "initech", "rpm": 100, "weight": 2})
    assert (made.status_code, made.json()["weight"]) == (201, 2)
    server.keys["initech"] = made.json()["key"]
    assert admin.patch("/admin/tenants/initech", json={"rpm": None, "tpm": 500}).json()["rpm"] is None
    assert server.ask("initech").headers["x-ratelimit-limit-tokens"] == "500"
    for action, status in (("suspend", 403), ("resume", 200)):
        admin.post(f"/admin/tenants/initech/{action}")
        assert server.ask("initech").status_code == status

    second = admin.post("/admin/keys", json={"tenant": "initech", "expires": "30d", "label": "ci"}).json()
    server.keys["second"] = second["key"]
    assert server.ask("second").is_success
    assert admin.post(f"/admin/keys/{second['key_id']}/revoke").json()["status"] == "revoked"
    assert server.ask("second").status_code == 401

    server.usage("initech", 3)
    assert admin.get("/admin/usage?tenant=initech&since=1h").json()["data"][0]["requests"] == 3
    assert admin.post("/admin/tenants/initech/erase").json()["confirmed"]
    assert admin.post("/admin/tenants", json={"name": "initech"}).status_code == 409
    log = admin.get("/admin/log?tenant=initech").json()["data"]
    assert [line["actor"] for line in log] == [id_of(server.admin_key)] * 7


def test_a_replica_is_drained_and_resumed(server, relay):
    named = {"url": relay.engine.url}
    try:
        (replica,) = server.admin.post("/admin/replicas/drain", json=named).json()["data"]
        assert (replica["model"], replica["draining"]) == ("relay", True)
        assert server.metric("replica_serving", **named) == 0
    finally:
        server.admin.post("/admin/replicas/resume", json=named)
    assert server.ask("acme").is_success


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/admin/tenants", "{", 400, "JSON object"),
        ("POST", "/admin/tenants", "[]", 400, "JSON object"),
        ("POST", "/admin/tenants", '{"name": 5}', 400, "name"),
        ("POST", "/admin/tenants", '{"name": "x", "self": 1}', 400, "self: unknown field"),
        pytest.param("POST", "/admin/tenants", " " * (2**20 + 1), 413, "larger", id="huge"),
        ("PATCH", "/admin/tenants/acme", '{"rpm": "5"}', 400, "rpm"),
        ("PATCH", "/admin/tenants/acme", '{"name": "other"}', 400, "name: unknown field"),
        ("PATCH", "/admin/tenants/acme?rpm=5", "", 400, "JSON body"),
        ("POST", "/admin/tenants/acme/erase", '{"dry_run": true}', 400, "dry_run"),
        ("POST", "/admin/keys", '{"tenant": "acme", "kind": "admin"}', 400, "one tenant"),
        ("POST", "/admin/keys", '{"tenant": "acme", "expires": "9999-12-31"}', 400, "expires"),
        ("GET", "/admin/tenants/%00", "", 404, "no such tenant"),
        ("GET", "/admin/usage?after=%C3%A9", "", 400, "`next` of an earlier page"),
        ("POST", "/admin/reload", '{"dry_run": true}', 400, "dry_run"),
        ("GET", "/admin/usage?by=week", "", 400, "by"),
        ("GET", "/admin/usage?since=999999999w", "", 400, "since"),
        ("POST", "/admin/replicas/drain", '{"url": 5}', 404, "no such replica"),
        ("DELETE", "/admin/tenants/acme", "", 405, "GET, PATCH"),
    ],
)
def test_a_mistake_is_named(server, method, path, body, status, cause):
    reply = server.admin.request(method, path, content=body)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_usage_is_streamed_whole_or_paged(server):
    server.add("paged")
    hours = range(0, 1300 * 3_600_000, 3_600_000)
    write_records(
        server.store, [UsageRecord(at, "r", "paged", "k", "m", 9, 4, 2, "completed") for at in hours]
    )
    asked = {"by": "hour", "tenant": "paged"}
    whole = server.admin.get("/admin/usage", params=asked)
    assert (list(whole.json()), whole.headers["transfer-encoding"]) == (["data"], "chunked")
    pages = [server.admin.get("/admin/usage", params=asked | {"limit": 650}).json()]
    while pages[-1]["next"]:
        pages.append(
            server.admin.get("/admin/usage", params=asked | {"limit": 650, "after": pages[-1]["next"]}).json()
        )
    assert [len(page["data"]) for page in pages] == [650, 650]
    assert pages[0]["data"] + pages[1]["data"] == whole.json()["data"]
