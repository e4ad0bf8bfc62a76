"""llama.cpp's slots: who may reuse one, and which gateway may touch it."""

import asyncio

import pytest

from partywall.core.errors import SetupError, UpstreamFault
from partywall.tenancy import schema
from partywall.tenancy.leases import Leases
from partywall.tenancy.store import Store
from partywall.upstream.slots import Slots
from tests.support.driving import ask, until


def reuses(replica):
    return [body["cache_prompt"] for body in replica.tenant_requests]


async def test_a_slot_is_cleared_whenever_its_scope_changes(engine, gateway):
    replica = await engine("llama.cpp", slots=1)
    backend = await gateway(replica)
    for tenant in ("acme", "acme", "globex", "acme", "acme"):
        await ask(backend, tenant)
    assert reuses(replica) == [False, True, False, False, True]


async def test_each_scope_keeps_its_slot_while_there_are_enough(engine, gateway):
    replica = await engine("llama.cpp", slots=3)
    backend = await gateway(replica)
    for tenant in "abcabc":
        await ask(backend, tenant)
    assert reuses(replica) == [False] * 3 + [True] * 3


async def test_after_a_request_that_may_still_run_no_owner_is_believed(engine, gateway, monkeypatch):
    replica = await engine("llama.cpp", slots=1)
    backend = await gateway(replica)
    monkeypatch.setattr("partywall.upstream.slots.SETTLE_TIME", 600)
    await ask(backend, "acme")
    replica.faults = {"500"}
    with pytest.raises(UpstreamFault):
        await ask(backend, "globex")
    replica.faults = set()
    for tenant in ("acme", "globex", "globex"):
        await ask(backend, tenant)
    assert not any(reuses(replica))


async def test_two_gateways_divide_the_slots_and_one_inherits_them(engine, gateway):
    replica = await engine("llama.cpp", slots=4)
    first, second = await gateway(replica), await gateway(replica)
    await until(lambda: [backend.replicas[0].slots.leased for backend in (first, second)] == [2, 2])
    used = []
    for backend in (first, second):
        replica.requests.clear()
        await asyncio.gather(*(ask(backend, f"tenant-{number}") for number in range(8)))
        used.append({body["id_slot"] for body in replica.tenant_requests})
    assert sorted([*used[0], *used[1]]) == [0, 1, 2, 3]
    await first.close()
    await until(lambda: second.replicas[0].slots.leased == 4)


async def test_a_gateway_for_which_no_slot_is_left_says_so(engine, gateway):
    replica = await engine("llama.cpp", slots=1)
    first = await gateway(replica)
    with pytest.raises(SetupError, match="no slot left"):
        await gateway(replica, start_timeout=0.3)
    assert first.ready


async def test_a_lease_that_was_lost_leaves_the_owner_unknown(tmp_path):
    store = Store.open(tmp_path / "data")
    slots = Slots(Leases(store, ttl=600), "server", total=1)
    await slots.rebalance()
    slot = slots.take(b"acme")
    slot.begin(b"acme")
    slot.end(b"acme", processed=True)
    slot.busy = False
    assert slot.owner == b"acme"

    with store.database.write() as connection:  # as if it had lapsed, and another gateway had come and gone
        connection.execute(schema.leases.delete())
    await slots.rebalance()
    assert not slots.take(b"acme").begin(b"acme")
    store.close()
