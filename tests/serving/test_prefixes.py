"""A server's prefixes when a backend is slow or fails, the date changes, or there are many."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from partywall.core.errors import SetupError
from partywall.core.prefixes import COUNTED_PAGE_TOKENS
from partywall.engine.kernels.paged import PAGE_TOKENS
from partywall.serving.operations import Operations
from partywall.tenancy import prefixes
from partywall.text.prefixes import DeclaredPrefix
from tests.support.scripted import Scripted, scripted
from tests.support.server import wait_for

DATED = "{{ strftime_now('%B') }}{% for m in messages %} {{ m.content }}{% endfor %}"


class Sharing(Scripted):
    """It fails on a prefix that begins with "bad", and computes one that begins with "slow" until told."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self.texts, self.computing, self.go_on = [], asyncio.Event(), asyncio.Event()

    async def set_prefixes(self, prefixes):
        self.texts = [self.tokenizer.decode(prefix.ids) for prefix in prefixes]
        if any(text.startswith("bad") for text in self.texts):
            self.texts = []
            raise SetupError("it could not be computed")
        if any(text.startswith("slow") for text in self.texts):
            self.computing.set()
            await self.go_on.wait()

    def shared_tokens(self, prefix):
        return len(prefix.ids)


class Operator:
    def __init__(self, server, tokenizer):
        self.server, self.store, self._tokenizer = server, server.tenancy.store, tokenizer

    async def serve(self, name, template="plain", room=4096):
        backend = Sharing(self._tokenizer)
        await self.server.upkeep.add(backend.served_as(name, template, pinned_tokens=room))
        return backend

    @property
    def operations(self):
        rulers = {name: keeper.ruler for name, keeper in self.server.upkeep.keepers().items()}
        return Operations(self.store, [], rulers)

    async def add(self, model, text, wait=60, **entry):
        entry["text"] = text.ljust(32, ".")
        return await asyncio.to_thread(
            self.operations.prefixes.add, text, model, entry, replacing=False, wait=wait
        )

    async def erase(self, tenant, wait=60):
        return await asyncio.to_thread(self.operations.erase, tenant, wait)


@pytest.fixture
async def operator(tokenizer):
    # An operation that waits for the server takes the loop's only thread, so upkeep must do without one.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async with scripted(tokenizer, "plain") as model:
        yield Operator(model.server, tokenizer)


def test_room_is_counted_in_the_engines_pages():
    assert COUNTED_PAGE_TOKENS == PAGE_TOKENS


async def test_a_slow_prefix_holds_up_only_the_erasure_of_its_own_audience(operator):
    slow, other = await operator.serve("slow"), await operator.serve("other")
    operator.store.add_tenant("owner")
    operator.store.add_tenant("stranger")
    assert not (await operator.add("slow", "slow", wait=0, audience=["owner"])).confirmed
    await slow.computing.wait()
    assert (await operator.add("other", "quick", audience=["stranger"])).confirmed
    assert (await operator.erase("stranger")).confirmed
    assert other.texts == []
    assert not (await operator.erase("owner", wait=1)).confirmed
    slow.go_on.set()
    assert (await operator.erase("owner")).confirmed
    assert slow.texts == []


async def test_a_removal_is_not_confirmed_while_the_prefix_is_being_computed(operator):
    slow = await operator.serve("slow")
    await operator.add("slow", "slow", wait=0)
    await slow.computing.wait()
    assert not (await asyncio.to_thread(operator.operations.prefixes.remove, "slow", 0)).confirmed
    slow.go_on.set()
    await operator.add("slow", "brief", wait=0)  # which the server may never see
    assert (await asyncio.to_thread(operator.operations.prefixes.remove, "brief")).confirmed
    assert slow.texts == []


async def test_a_prefix_that_fails_is_reported_and_takes_no_other_with_it(operator):
    await operator.serve("new")
    await operator.add("new", "first")
    failed = await operator.add("new", "bad")
    assert (failed.confirmed, "not shared: it could not be computed" in failed.servers[0]) == (False, True)
    assert (await operator.add("new", "last")).confirmed
    restarted = await operator.serve("new")
    assert [text.rstrip(".") for text in restarted.texts] == ["first", "last"]
    assert operator.server.tenancy.traffic.alerts["", "new", "prefix_not_shared"] == 2


async def test_a_prefix_is_encoded_again_only_when_the_date_changes(operator, monkeypatch):
    def set_month(month):
        clock = type("Clock", (), {"now": staticmethod(lambda: datetime(2030, month, 1))})
        monkeypatch.setattr("partywall.text.rendering.datetime", clock)

    set_month(5)
    backend = await operator.serve("new", DATED, room=32)
    await operator.add("new", "a" * 40, role="system")
    keeper, encoded, encode = operator.server.upkeep.keepers()["new"], [], DeclaredPrefix.encode
    monkeypatch.setattr(DeclaredPrefix, "encode", lambda self: encoded.append(1) or encode(self))
    assert not await keeper.update(operator.store.prefixes())
    assert not encoded
    set_month(9)  # whose longer name takes a page more than there is room for
    await keeper.update(operator.store.prefixes())
    assert (len(encoded), backend.texts[0][:11]) == (1, "September a")


async def test_an_erasure_by_the_first_release_takes_the_text_too(operator, monkeypatch):
    backend = await operator.serve("new")
    await operator.add("new", "alone", audience=["acme"])
    with monkeypatch.context() as first_release:
        first_release.setattr(prefixes, "leave_audiences", lambda *_: {})
        operator.store.erase("acme")
    await asyncio.to_thread(wait_for, lambda: not operator.store.prefixes())
    assert backend.texts == []
