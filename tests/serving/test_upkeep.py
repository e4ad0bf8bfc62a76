"""Models come and go while the server runs."""

import asyncio

import pytest

from partywall.core.errors import SetupError
from partywall.serving import upkeep as upkeeping
from partywall.serving.tending import Tender
from tests.support.driving import until
from tests.support.protocols import CHAT, answer_of, hello
from tests.support.scripted import Scripted, scripted


async def names(model):
    return [each["id"] for each in (await model.http.get("/v1/models")).json()["data"]]


async def test_a_model_is_added_replaced_and_removed_beside_a_running_request(tokenizer):
    first, second = Scripted(tokenizer, "first"), Scripted(tokenizer, "second")
    async with scripted(tokenizer, "plain", "Undisturbed") as model:
        upkeep, started, go_on = model.server.upkeep, asyncio.Event(), asyncio.Event()
        model.after_first_token = lambda: started.set() or go_on.wait()
        running = asyncio.create_task(model.http.post(CHAT, json=hello(CHAT, model="m")))
        await started.wait()

        for backend in (first, second):
            await upkeep.add(backend.served_as("new", "plain"))
            assert (
                answer_of(await model.http.post(CHAT, json=hello(CHAT, model="new"))).text == backend.script
            )
        await until(lambda: first.closed, seconds=30)
        assert (await names(model), second.closed) == (["m", "new"], False)

        model.server.tenancy.store.add_tenant("later")
        await model.server.tenancy.directory.catch_up()
        assert (first.tenants, second.tenants) == (["acme"], ["acme", "later"])

        upkeep.remove("new")
        assert (await model.http.post(CHAT, json=hello(CHAT, model="new"))).status_code == 404
        await until(lambda: second.closed, seconds=30)
        go_on.set()
        assert answer_of(await running).text == "Undisturbed"


@pytest.mark.parametrize("cause", ["time", "erasure"])
async def test_a_removed_model_keeps_its_request_and_still_hears_of_erasures(tokenizer, monkeypatch, cause):
    async def erase(tenant):
        erased.append((tenant, model.closed))

    monkeypatch.setattr(upkeeping, "RETIREMENT_SECONDS", 0.1 if cause == "time" else 600)
    async with scripted(tokenizer, "plain", "Never whole") as model:
        started, erased, model.erase = asyncio.Event(), [], erase
        model.after_first_token = lambda: started.set() or asyncio.Event().wait()
        running = asyncio.create_task(model.http.post(CHAT, json=hello(CHAT)))
        await started.wait()
        model.server.upkeep.remove("m")
        if cause == "erasure":
            model.server.tenancy.store.erase("acme")
        code = (await running).json()["error"]["code"]
        await until(lambda: model.closed, seconds=30)
        assert (code, erased) == (
            ("model_changed", []) if cause == "time" else ("unknown_tenant", [("acme", False)])
        )


async def test_a_model_that_fails_to_get_ready_is_never_listed(tokenizer):
    async def fail(prefixes):
        assert await names(model) == ["m"]
        raise SetupError("no room")

    broken = Scripted(tokenizer)
    broken.set_prefixes = fail
    async with scripted(tokenizer, "plain") as model:
        with pytest.raises(SetupError):
            await model.server.upkeep.add(broken.served_as("new", "plain"))
        assert (await names(model), broken.closed) == (["m"], True)


async def test_a_model_knows_a_tenant_that_came_just_before_it_was_listed(tokenizer, monkeypatch):
    backend, looks = Scripted(tokenizer), []
    async with scripted(tokenizer, "plain") as model:
        upkeep, tenancy, tell_prefixes = model.server.upkeep, model.server.tenancy, Tender.tell_prefixes

        async def as_a_tenant_comes(tender):
            if tender.model.name == "new" and not looks:
                looks.append(tender)
                tenancy.store.add_tenant("late")
                await tenancy.directory.catch_up()
            return await tell_prefixes(tender)

        monkeypatch.setattr(Tender, "tell_prefixes", as_a_tenant_comes)
        await upkeep.add(backend.served_as("new", "plain"))
        assert backend.tenants == ["acme", "late"]
