import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from partywall.core.errors import Unavailable
from partywall.core.relay import Bill
from partywall.core.scope import PROBE_TENANT
from partywall.link import Link
from partywall.provider.account import Account


class Senders:
    """Each request holds its seat until `go_on`."""

    def __init__(self, concurrency=4):
        link = Link("http://127.0.0.1", {}, 1, keep_alive=0)  # never opened
        self.account = Account(link, window=100, concurrency=concurrency, max_queue=99, alert=print)
        self.go_on, self.sent, self.tasks = asyncio.Event(), [], []

    async def send(self, name, count=1):
        async def exchange():
            self.sent.append(name)
            await self.go_on.wait()

        scope = SimpleNamespace(tenant=replace(PROBE_TENANT, name=name))
        self.tasks += [
            asyncio.create_task(self.account.send(scope, 1, exchange, Bill())) for _ in range(count)
        ]
        await asyncio.sleep(0.01)

    async def outcomes(self):
        self.go_on.set()
        return await asyncio.gather(*self.tasks, return_exceptions=True)


@pytest.fixture
async def senders():
    yield (senders := Senders())
    await senders.outcomes()


async def test_two_tenants_together_leave_a_seat_for_one_that_has_none():
    senders = Senders(concurrency=8)
    for name, count in (("acme", 9), ("globex", 9), ("initech", 2)):
        await senders.send(name, count)
    assert senders.sent == ["acme"] * 6 + ["globex", "initech"]
    await senders.outcomes()


async def test_one_tenant_leaves_seats_for_others_and_a_probe_waits_for_nobody(senders):
    await senders.send("acme", 9)
    await senders.send("globex", 2)
    await senders.send(PROBE_TENANT.name)
    assert senders.sent == ["acme", "acme", "acme", "globex", PROBE_TENANT.name]


async def test_what_waits_is_not_sent_once_the_account_is_shut(senders):
    await senders.send("acme", 5)
    await senders.account.shut()
    assert [type(outcome) for outcome in (await senders.outcomes())[3:]] == [Unavailable] * 2
    assert len(senders.sent) == 3
