"""The admin port: its credential, its API and its page."""

import httpx
import pytest
from playwright.sync_api import sync_playwright

from partywall.http.admin import app
from partywall.tenancy.alerts import AlertRecord, write_alerts
from partywall.tenancy.keys import id_of
from tests.support.services import program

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
        assert f"{relay.engine.url}: draining" in server.admin.get("/").text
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


def test_the_page_in_a_browser(server):
    server.add("watched", rpm=2, cache_tokens=128)
    for _ in range(3):
        server.ask("watched", model="chat", prompt=list(range(4000, 4040)), ignore_eos=True)
    hostile = "<img src=x onerror=alert(1)>"
    write_alerts(server.store, [AlertRecord("sweep", "32 candidates in 4 s", "watched", hostile)])
    viewer = {"username": "anyone", "password": server.store.add_key(None, kind="viewer")}
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(http_credentials=viewer, viewport={"width": 390, "height": 800})
        fetched, complaints = set(), []
        page.on("request", lambda request: fetched.add(request.url))
        page.on("console", complaints.append)
        page.goto(server.admin_url)

        def cells(table, name):
            row = page.get_by_role("table", name=table).get_by_role("row").filter(has_text=name)
            return [" ".join(text.split()) for text in row.locator("td").all_inner_texts()]

        assert cells("Tenants", "watched") == [
            "2",
            "80",
            "8",
            "40%",
            "32 of 128",
            "1 1 rate_limit_exceeded",
            "0",
        ]
        assert cells("Models", "chat")[3:] == ["holds"] * 7
        assert cells("Models", "relay")[3:] == ["holds", "no", "no", "no", "holds", "no", "no"]
        assert cells("Alerts", "watched")[1:] == ["sweep", f"watched user {hostile}", "32 candidates in 4 s"]
        assert page.locator("img, script, form, button").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert (fetched, complaints) == ({f"{server.admin_url}/"}, [])
