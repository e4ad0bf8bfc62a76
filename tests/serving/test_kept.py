"""A kept response is its owner's alone, in memory and in Valkey."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from partywall.tenancy import erasure
from partywall.tenancy.kept import Sealer
from tests.support.protocols import RESPONSES, ignored
from tests.support.scripted import scripted

SECRET = "the combination is 4711"
ALLOWANCE = 20_000


class Tenants:
    def __init__(self, model):
        self.model, self.tenancy, self.keys = model, model.server.tenancy, {}

    async def add(self, name, **settings):
        self.keys[name] = {"x-api-key": self.tenancy.store.add_tenant(name, **settings)}
        await self.tenancy.directory.catch_up()

    async def set(self, name, **settings):
        self.tenancy.store.set_tenant(name, **settings)
        await self.tenancy.directory.catch_up()

    def post(self, tenant, path=RESPONSES, **body):
        return self.model.http.post(path, json={"input": SECRET} | body, headers=self.keys[tenant])

    async def create(self, tenant, **body):
        return (await self.post(tenant, **body)).raise_for_status().json()

    async def has(self, tenant, response, **user):
        found = await self.model.http.get(
            f"{RESPONSES}/{response['id']}", params=user, headers=self.keys[tenant]
        )
        assert found.status_code in (200, 404), found.text
        return found.status_code == 200

    async def on_every_route(self, tenant, response_id, item_id, **user):
        """All that each answer shows, but the request's own id. The last route deletes."""
        http, url, key = self.model.http, f"{RESPONSES}/{response_id}", self.keys[tenant]
        bodies = [
            {"previous_response_id": response_id},
            {"input": [{"type": "item_reference", "id": item_id}]},
        ]
        answers = [
            *[
                await self.post(tenant, **body, **user, stream=stream)
                for body in bodies
                for stream in (False, True)
            ],
            *[await self.post(tenant, f"{RESPONSES}/input_tokens", **body, **user) for body in bodies],
            *[await http.request(method, url, params=user, headers=key) for method in ("GET", "DELETE")],
        ]
        own = ("x-request-id", "date")
        return [
            (each.status_code, each.text, {k: v for k, v in each.headers.items() if k not in own})
            for each in answers
        ]


@asynccontextmanager
async def serve(tokenizer, valkey_url):
    async with scripted(
        tokenizer, "plain", SECRET, {"valkey_url": valkey_url, "kept_response_bytes": ALLOWANCE}
    ) as model:
        yield Tenants(model)


@pytest.fixture(params=["memory", "valkey"])
async def tenants(request, tokenizer, monkeypatch):
    monkeypatch.setattr("partywall.serving.tending.TENDING_SECONDS", 0.05)
    url = request.getfixturevalue("valkey_server").url if request.param == "valkey" else None
    async with serve(tokenizer, url) as tenants:
        await tenants.add("a")
        await tenants.add("b")
        await tenants.add("users", isolate_users=True)
        yield tenants


async def test_anothers_id_gets_the_answer_of_a_made_up_one_on_every_route(tenants):
    ann = {"user": "ann"}
    for owner, user, strangers in (
        ("a", {}, [("b", {}), ("users", ann)]),
        (
            "users",
            ann,
            [
                ("users", {"user": "bob"}),
                ("users", {}),
                ("users", ann | {"safety_identifier": "x"}),
                ("a", ann),
            ],
        ),
    ):
        response = await tenants.create(owner, **user)
        real, made_up = (response["id"], response["output"][0]["id"]), (f"resp_{'0' * 32}", "nonsense")
        for stranger, name in strangers:
            answers = await tenants.on_every_route(stranger, *real, **name)
            assert answers == await tenants.on_every_route(stranger, *made_up, **name)
            assert {(status, text) for status, text, _ in answers} == {(404, answers[0][1])}
            assert "store: false" in answers[0][1]
        assert [status for status, _, _ in await tenants.on_every_route(owner, *real, **user)] == [200] * 8
        assert await tenants.on_every_route(owner, *real, **user) == answers  # now that it is deleted


async def test_it_is_read_back_whole_and_by_any_user_of_a_tenant_that_isolates_none(tenants):
    response = await tenants.create("a", user="ann", metadata={"ticket": "7"})
    found = await tenants.model.http.get(f"{RESPONSES}/{response['id']}", headers=tenants.keys["a"])
    assert found.json() == response
    assert (response["store"], response["metadata"]) == (True, {"ticket": "7"})


async def test_what_is_not_kept_says_so(tenants):
    await tenants.set("b", response_ttl=0)
    for tenant, body, names in (
        ("a", {"store": False}, set()),
        ("users", {}, {"store"}),
        ("b", {}, {"store"}),
        ("a", {"metadata": {str(n): "a" * 1000 for n in range(20)}}, {"store"}),
    ):
        response = await tenants.post(tenant, **body)
        assert (response.json()["store"], ignored(response)) == (False, names)
        assert not await tenants.has(tenant, response.json())


async def test_a_tenant_at_its_allowance_loses_only_its_own_oldest(tenants):
    quiet = await tenants.create("b")
    responses = [await tenants.create("a") for _ in range(20)]
    kept = [await tenants.has("a", response) for response in responses]
    assert kept == sorted(kept)
    assert 5 < sum(kept) < 15
    assert await tenants.has("b", quiet)


async def test_one_that_can_be_read_can_be_continued(tenants):
    for length in range(0, 1000, 100):  # so that the allowance ends at each part of a response
        responses = [await tenants.create("a", metadata={"a": "a" * length}) for _ in range(9)]
        oldest, *_ = [each["id"] for each in responses if await tenants.has("a", each)]
        assert (await tenants.post("a", previous_response_id=oldest, store=False)).status_code == 200


async def test_a_tenants_reads_leave_the_shelf_to_others(tenants):
    busy, quiet = await tenants.create("a"), await tenants.create("b")
    shelf, held, go_on = tenants.tenancy.shelf, [], asyncio.Event()
    get = shelf.get

    async def slow_for_a(tenant, name):
        if tenant.name == "a":
            held.append(name)
            await go_on.wait()
        return await get(tenant, name)

    shelf.get = slow_for_a
    reads = asyncio.gather(*(tenants.has("a", busy) for _ in range(10)))
    for _ in range(10):
        assert await tenants.has("b", quiet)
    at_once = len(held)
    go_on.set()
    assert all(await reads)
    assert at_once <= 2


async def test_a_query_that_names_two_users_is_refused(tenants):
    response = await tenants.create("users", user="ann")
    assert await tenants.has("users", response, safety_identifier="ann")
    url = f"{RESPONSES}/{response['id']}?user=bob&user=ann"
    refused = await tenants.model.http.get(url, headers=tenants.keys["users"])
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "user")


async def test_the_deepest_tool_that_is_accepted_is_read_back(tenants):
    parameters = json.loads('{"a":' * 251 + "{}" + "}" * 251)
    tools = [{"type": "function", "name": "f", "parameters": parameters}]
    assert await tenants.has("a", await tenants.create("a", tools=tools, tool_choice="none"))


async def test_a_response_expires_and_a_lowered_ttl_holds_for_it(tenants):
    await tenants.set("b", response_ttl=0.05)
    old, brief = await tenants.create("a"), await tenants.create("b")
    await tenants.set("b", response_ttl=1000)
    await asyncio.sleep(0.1)
    assert (await tenants.has("a", old), await tenants.has("b", brief)) == (True, False)
    await tenants.set("a", response_ttl=0.05)
    assert not await tenants.has("a", old)


async def test_a_ttl_of_0_destroys_what_was_kept_though_nobody_asks_for_it(tenants):
    response, before = await tenants.create("a"), tenants.tenancy.directory.tenants["a"]
    name = Sealer(before.secret, []).name(response["id"], "response")
    assert await tenants.tenancy.shelf.get(before, name)
    await tenants.set("a", response_ttl=0)
    async with asyncio.timeout(30):
        while await tenants.tenancy.shelf.get(before, name):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await tenants.set("a", response_ttl=1000)
    assert not await tenants.has("a", response)


async def test_erasure_destroys_them(tenants):
    kept, doomed = await tenants.create("b"), await tenants.create("a")
    shelf, before = tenants.tenancy.shelf, tenants.tenancy.directory.tenants["a"]
    name = Sealer(before.secret, []).name(doomed["id"], "response")
    assert await shelf.get(before, name)
    receipt = await asyncio.to_thread(erasure.erase, tenants.tenancy.store, "a", [])
    assert receipt.confirmed
    assert "responses that it kept" in str(receipt.erased)
    assert await shelf.get(before, name) is None
    assert await tenants.has("b", kept)


async def test_valkey_and_the_store_hold_nothing_readable_and_a_changed_record_is_not_found(
    tokenizer, valkey_server
):
    async with serve(tokenizer, valkey_server.url) as tenants:
        await tenants.add("users", isolate_users=True)
        ann, bob = [await tenants.create("users", user=user) for user in ("ann-smith", "bob-jones")]
        await tenants.tenancy.journal.flush()
        client, folder = valkey_server.client, Path(tenants.tenancy.store.database.location).parent
        records = {key: client.get(key) for key in client.scan_iter() if client.type(key) == b"string"}
        everything = b"".join(
            [*client.scan_iter(), *records.values(), *(file.read_bytes() for file in folder.iterdir())]
        )
        assert len(records) == 6
        assert not any(text.encode() in everything for text in (SECRET, "ann-smith", ann["id"]))
        assert all(0 < client.ttl(key) <= 86_400 for key in client.scan_iter())

        keys = list(records)
        for key, other in zip(keys, [*keys[1:], keys[0]], strict=True):
            client.set(key, records[other])
        assert not await tenants.has("users", ann, user="ann-smith")
        assert not await tenants.has("users", bob, user="bob-jones")


async def test_without_valkey_an_answer_is_given_unkept_and_a_read_is_a_503(tokenizer, valkey_server):
    async with serve(tokenizer, valkey_server.url) as tenants:
        await tenants.add("a")
        earlier = await tenants.create("a")
        valkey_server.stop()
        response = await tenants.post("a")
        assert (response.json()["store"], ignored(response)) == (False, {"store"})
        assert (await tenants.post("a", previous_response_id=earlier["id"])).status_code == 503
        receipt = await asyncio.to_thread(erasure.erase, tenants.tenancy.store, "a", [], 1)
        assert not receipt.confirmed
