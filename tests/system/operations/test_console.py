"""The console and the tenants' port, in a real browser."""

import re
import time

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from partywall.http.admin.console.actions import ACTIONS
from partywall.http.admin.console.pages import PAGES
from partywall.http.admin.console.tenants import SETTINGS
from partywall.tenancy.alerts import AlertRecord, write_alerts
from partywall.tenancy.spelling import read_setting, spell_settings
from partywall.tenancy.tenants import TenantSettings
from partywall.tenancy.usage import UsageRecord
from tests.support.issuer import Issuer
from tests.support.operated import Operated
from tests.support.records import write_records
from tests.support.services import program

HOSTILE = '"><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


@pytest.fixture
def signed_in(browser, server):
    """Opens a page as an operator does: with a key as the password."""

    def open_page(key=server.admin_key, width=1280):
        credentials = {"username": "anyone", "password": key}
        context = browser.new_context(
            base_url=server.admin_url, http_credentials=credentials, viewport={"width": width, "height": 800}
        )
        return context.new_page()

    yield open_page
    for context in browser.contexts:
        context.close()


def cells(page, table, text):
    row = page.get_by_role("table", name=table).get_by_role("row").filter(has_text=text)
    return [" ".join(each.split()) for each in row.locator("td").all_inner_texts()]


def press(page, name, role="button"):
    """By the keyboard alone."""
    target = page.get_by_role(role, name=name, exact=True)
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            with page.expect_navigation():
                return page.keyboard.press("Enter")
    pytest.fail(f"the keyboard doesn't reach {name}")


def test_a_tenants_whole_life_by_the_keyboard(server, signed_in):
    page = signed_in()
    page.goto("/")
    press(page, "Tenants", "link")
    press(page, "Add a tenant", "link")
    page.get_by_label("Name").fill("umbrella")
    page.get_by_label("Budget", exact=True).fill("lots")
    press(page, "Add the tenant")
    expect(page.get_by_role("alert")).to_contain_text("Budget must be a number")
    page.get_by_label("Budget", exact=True).fill("0.50")
    press(page, "Add the tenant")
    server.keys["umbrella"] = page.locator(".key").inner_text()
    for _ in range(2):
        server.ask(
            "umbrella", model="chat", prompt=list(range(4000, 4040)), ignore_eos=True
        ).raise_for_status()
    server.usage("umbrella", 2)

    page.reload()
    assert server.keys["umbrella"] not in page.content()
    assert page.locator("figcaption b").all_inner_texts() == ["2", "40%", "0.192", "0.048"]
    expect(page.locator("dl")).to_contain_text("38% of 0.50 a month")
    server.store.set_tenant("umbrella", tpm=900)  # while the form is open
    page.get_by_label("Requests a minute").fill("7")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Saved: requests a minute.")
    settings = server.store.tenant("umbrella").settings
    assert (settings.rpm, settings.tpm) == (7, 900)

    (key,) = server.store.keys("umbrella")
    for button, confirmation, before, after in (
        ("Suspend", "Suspend", 200, 403),
        (f"Revoke {key.id}", "Revoke", 403, 401),
    ):
        page.get_by_role("button", name=button).press("Enter")
        expect(page.get_by_role("link", name="Cancel")).to_be_visible()
        assert server.ask("umbrella", model="chat").status_code == before
        press(page, confirmation)
        assert server.ask("umbrella", model="chat").status_code == after
    page.get_by_role("button", name="Erase").press("Enter")
    for typed, status in (("yes", "suspended"), ("umbrella", "erased")):
        page.get_by_label("Type umbrella to confirm").fill(typed)
        press(page, "Erase")
        assert server.store.tenant("umbrella").status == status
    expect(page.get_by_role("status")).to_contain_text("its secret, overwritten")


def test_tenants_are_searched_sorted_and_paged(server, signed_in):
    for number in range(55):
        server.store.add_tenant(f"crowd-{number:02}", cache_tokens=0)
    now = round(time.time() * 1000)
    write_records(
        server.store,
        [
            UsageRecord(now, name, name, "k", "m", 10**6, 0, 1, "completed", 0, f"{cost} 0 0 0")
            for name, cost in (("crowd-52", 9), ("crowd-07", 10))
        ],
    )
    page = signed_in()
    page.goto("/console/tenants")
    page.get_by_role("searchbox").fill("CROWD")
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="Cost").click()
    expect(page.get_by_role("rowheader")).to_have_count(50)
    assert page.get_by_role("rowheader").all_inner_texts()[:3] == ["crowd-07", "crowd-52", "crowd-00"]
    assert cells(page, "Tenants", "crowd-07") == ["1", "1,000,001", "0%", "10.00", "0.00", "no budget"]
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("navigation", name="Pages")).to_contain_text("51 to 55 of 55")


def test_a_prefix_is_shared_a_miss_is_explained_and_a_replica_is_drained(server, relay, signed_in):
    text = "You answer questions about anvils.\nYou are brief, and you never speak of rockets or of birds."
    page = signed_in()
    page.goto("/console/prefixes")
    for label, value in (("Name", "anvils"), ("Audience", "acme"), ("Text", text)):
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Share it").click()
    assert cells(page, "Prefixes", "anvils")[-2] == "in effect"
    assert [prefix.content["text"] for prefix in server.store.prefixes()] == [text]

    page.get_by_role("link", name="Why did a request miss?").click()
    page.get_by_label("Tenant").fill("acme")
    system = text.replace("You are", " You are").replace("\n", "\\n")
    page.get_by_label("Request").fill(
        f'{{"model": "chat", "messages": [{{"role": "system", "content": "{system}"}}]}}'
    )
    page.get_by_role("button", name="Explain").click()
    expect(page.get_by_role("region", name="anvils")).to_contain_text("the white space differs")

    page.goto("/console/prefixes")
    for _ in range(2):
        page.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("status")).to_contain_text("Removed anvils.")

    page.goto("/console/models")
    assert cells(page, "Promises of chat", "P3")[0] == "yes"
    holds, _, confirmed = cells(page, "Promises of relay", "P1")
    assert (holds, confirmed[:11], cells(page, "Promises of relay", "P3")[::2]) == (
        "yes",
        "Verified 20",
        ["no", ""],
    )
    for _ in range(2):
        page.get_by_role("button", name="Drain").click()
    assert cells(page, "Replicas", "relay")[-2] == "draining"
    page.get_by_role("button", name="Resume").click()
    assert server.ask("acme").is_success


@pytest.mark.parametrize("kind", ["viewer", "admin"])
def test_every_page_fits_a_phone_loads_nothing_and_keeps_text_as_text(server, signed_in, kind):
    server.store.add_key("acme", label=HOSTILE)
    write_alerts(server.store, [AlertRecord("sweep", HOSTILE, "acme", HOSTILE)])
    page, fetched, complaints = signed_in(server.store.add_key(None, kind=kind), width=360), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", complaints.append)
    for route in PAGES:
        assert page.goto(route.format(name="acme")).ok
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), route
        assert page.locator("img, script").count() == 0
        unlabelled = "[...document.querySelectorAll('input:not([type=hidden]), select, textarea')]"
        assert page.evaluate(f"{unlabelled}.every(field => field.labels.length)")
        assert kind == "admin" or page.locator("form[method=post] button").count() == 0
    assert (len(fetched), complaints) == (len(PAGES), [])
    page.goto("/console/alerts?tenant=acme")
    assert page.get_by_role("cell", name=HOSTILE, exact=True).count()


def test_no_viewer_and_no_other_site_changes_anything(server, signed_in):
    def token_of(key):
        page = httpx.get(f"{server.admin_url}/console/tenants/acme", auth=("", key)).text
        return re.search(r'name="token" value="(\w+)"', page)[1]

    viewer = server.store.add_key(None, kind="viewer")
    own, before = token_of(server.admin_key), server.store.audit_log()
    with httpx.Client(base_url=server.admin_url) as client:
        for route in ACTIONS:
            for key, token, site in (
                (viewer, token_of(viewer) if route.endswith("erase") else own, "same-origin"),
                (server.admin_key, "", "same-origin"),
                (server.admin_key, own[::-1], "same-origin"),
                (server.admin_key, own, "same-site"),
            ):
                form, headers = {"token": token, "confirmed": "yes"}, {"sec-fetch-site": site}
                reply = client.post(route.format(name="acme"), data=form, auth=("", key), headers=headers)
                assert reply.status_code == 403, route
        assert {client.get(route.format(name="acme")).status_code for route in PAGES} == {401}

    page = signed_in()
    page.goto("/")  # so that the browser holds the password
    page.goto(f"{server.url}/livez")
    target = f"{server.admin_url}/console/tenants/acme"
    page.set_content(
        f'<form method="post" action="{target}/suspend">'
        '<button name="confirmed" value="yes">Win</button></form>'
        f'<iframe src="{target}"></iframe>'
    )
    assert page.frames[1].locator("form").count() == 0
    page.get_by_role("button", name="Win").click()
    expect(page.get_by_role("alert")).to_contain_text("did not come from the console")
    assert server.store.audit_log() == before


def test_the_form_has_every_setting_and_reads_back_what_it_shows():
    assert SETTINGS.keys() == TenantSettings.model_fields.keys()
    unusual = TenantSettings(
        budget="0.10", models=["a", "b"], cache_ttl=90, rotate_every=86_400, response_ttl=0
    )
    for settings in (TenantSettings(isolate_users=True), unusual):
        read = {
            name: read_setting(name, text, called=name) for name, text in spell_settings(settings).items()
        }
        assert TenantSettings(**read) == settings


def test_only_a_listed_origin_can_call_the_api_and_none_the_admin_port(tmp_path, relay, browser):
    script = """async ([url, key, body]) => {
        const headers = {authorization: `Bearer ${key}`, "content-type": "application/json"}
        const sent = fetch(url, {method: "POST", headers, body: JSON.stringify(body)})
        const reply = await sent.catch(() => null), id = reply?.headers.get("x-request-id")
        return reply && [reply.status, id?.length, (await reply.text()).slice(-8)]
    }"""
    with Issuer() as listed, Issuer() as other:
        config = {"models": [relay.model], "oidc": listed.config, "cors_origins": [listed.url]}
        with Operated(tmp_path, config) as server, browser.new_page() as page:
            url, body = f"{server.url}/v1/completions", {"prompt": "Good fences", "stream": True}
            page.goto(listed.url)
            assert page.evaluate(script, [url, listed.token(), body]) == [200, 32, "[DONE]\n\n"]
            assert page.evaluate(script, [url, listed.token(sub=None), body])[0] == 401
            assert page.evaluate(script, [f"{server.admin_url}/admin/reload", server.admin_key, {}]) is None
            page.goto(other.url)
            assert page.evaluate(script, [url, listed.token(), body]) is None
            assert [record["key_id"] for record in server.usage("acme", 1)] == ["oidc"]
            assert (
                server.admin.get(
                    "/admin/tenants", headers={"Authorization": f"Bearer {listed.token()}"}
                ).status_code
                == 401
            )
            assert listed.token()[:20] not in server.output
