"""Reservations, on servers that share a store."""

import asyncio
import time
from contextlib import asynccontextmanager, closing, suppress
from decimal import Decimal

import pytest

from partywall.config.server import ServerConfig
from partywall.core.errors import BudgetExceeded, Unavailable
from partywall.serving.operations import Operations
from partywall.tenancy import database
from partywall.tenancy.alerts import read_alerts
from partywall.tenancy.budgets import Hold, ledger, read_balances
from partywall.tenancy.budgets.balances import lock_budgets
from partywall.tenancy.budgets.ledger import Posting
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Store
from partywall.tenancy.usage import UsageRecord
from tests.support.records import write_records

CENT_A_TOKEN = "0 0 0 10000"


def costing(cents, tenant="acme", at=None):
    at_ms = round((at or time.time()) * 1000)
    return UsageRecord(
        at_ms, str(time.monotonic_ns()), tenant, "k", "m", 0, 0, cents, "completed", 0, CENT_A_TOKEN
    )


@asynccontextmanager
async def servers(store, count):
    running = [Tenancy(ServerConfig(), store) for _ in range(count)]
    tasks = [asyncio.create_task(each.journal.run()) for each in running]
    try:
        yield running
    finally:
        for server, task in zip(running, tasks, strict=True):
            task.cancel()
            await server.journal.close()


async def spend(server, amount, cents, tenant="acme"):
    """Whether it was let in."""
    journal, hold = server.journal, Hold(server.directory.tenants[tenant], Decimal(amount))
    try:
        await journal.ledger.reserve(hold)
        journal.record(costing(cents, tenant))
        return True
    except BudgetExceeded:
        return False
    finally:
        journal.ledger.settle(hold, standing=Decimal())


def balance(store, tenant="acme"):
    (row,) = Operations(store, []).budgets(tenant)
    return row["spent"], row["reserved"]


async def test_servers_that_race_spend_a_budget_exactly(any_store):
    async def until_refused(server, tenant):
        count = 0
        while await spend(server, "0.01", 1, tenant):
            count += 1
        return count

    for tenant in ("acme", "globex"):
        any_store.add_tenant(tenant, budget="0.6")
    async with servers(any_store, 3) as running:
        spenders = [(server, tenant) for tenant in ("acme", "globex") for server in running for _ in range(2)]
        counts = await asyncio.gather(*(until_refused(*spender) for spender in spenders))
    assert (sum(counts[:6]), sum(counts[6:])) == (60, 60)
    assert balance(any_store) == balance(any_store, "globex") == ("0.6", "0")
    assert [alert["kind"] for alert in read_alerts(any_store, "acme")].count("budget_low") == 1


async def test_requests_that_ask_together_are_not_each_given_the_same_money(any_store, monkeypatch):
    def slowly(*arguments):  # so that servers overlap, unless a lock keeps them apart
        balances = read_balances(*arguments)
        time.sleep(0.2)
        return balances

    monkeypatch.setattr(ledger, "read_balances", slowly)
    any_store.add_tenant("acme", budget=5)
    async with servers(any_store, 2) as running:
        asking = [spend(server, 1, 100) for server in running for _ in range(6)]
        assert sum(await asyncio.gather(*asking)) == 5


async def test_what_is_not_used_comes_back_and_the_alert_comes_before_the_end(store):
    store.add_tenant("acme", budget=10, budget_alert=50)
    async with servers(store, 1) as (server,):
        assert await spend(server, 10, 499)
        await server.journal.flush()
        assert not read_alerts(store)
        assert await spend(server, "5.01", 1)
        await server.journal.flush()
        (alert,) = read_alerts(store)
        assert alert["message"].startswith("50% of its budget is spent: 5 spent and 0 reserved of 10")
        assert not await spend(server, "5.000000001", 0)
        assert await spend(server, 5, 0)
    assert [alert["kind"] for alert in read_alerts(store)] == ["budget_low", "budget_exceeded"]


async def test_large_requests_early_in_the_day_silence_no_alert(store):
    store.add_tenant("acme", budget=10)
    async with servers(store, 1) as (server,):
        running = Hold(server.directory.tenants["acme"], Decimal(9))
        await server.journal.ledger.reserve(running)
        assert not await spend(server, 2, 0)
        server.journal.ledger.settle(running, standing=Decimal())
        await server.journal.flush()
        assert [alert["kind"] for alert in read_alerts(store)] == ["budget_exceeded"]
        assert [await spend(server, 9, 900) for _ in range(3)] == [True, False, False]
    assert [alert["kind"] for alert in read_alerts(store)][1:] == ["budget_low", "budget_exceeded"]


async def test_a_frozen_server_does_not_keep_a_budget_from_the_others(tmp_path, postgresql, monkeypatch):
    monkeypatch.setattr(database, "STALL_SECONDS", 1)
    with closing(Store.open(tmp_path, postgresql.new_database())) as store:
        store.add_tenant("acme", budget=1)
        async with servers(store, 1) as (server,):
            with pytest.raises(StoreUnavailable), store.database.write() as frozen:  # noqa: PT012
                lock_budgets(frozen, ["acme"])
                assert await spend(server, 1, 100)


@pytest.mark.parametrize(("period", "days"), [("day", 1), ("week", 7), ("month", 31)])
async def test_only_the_periods_own_usage_counts_even_from_before_the_budget(store, period, days):
    store.add_tenant("acme")
    write_records(store, [costing(900, at=time.time() - days * 86_400), costing(100), costing(900, "globex")])
    store.set_tenant("acme", budget=3, budget_period=period)
    async with servers(store, 1) as (server,):
        assert [await spend(server, 1, 100) for _ in range(3)] == [True, True, False]


async def test_a_client_that_leaves_while_the_store_answers_holds_nothing(store, monkeypatch):
    def as_the_client_leaves(posting, *arguments):
        loop.call_soon_threadsafe(leaving.cancel)
        write(posting, *arguments)

    store.add_tenant("acme", budget=1)
    loop, write = asyncio.get_running_loop(), Posting.write
    monkeypatch.setattr(Posting, "write", as_the_client_leaves)
    async with servers(store, 1) as (server,):
        with suppress(asyncio.CancelledError):
            await (leaving := asyncio.create_task(spend(server, 1, 100)))
        await server.journal.flush()
    assert balance(store) == ("0", "0")


@pytest.mark.parametrize("commits", [False, True])
async def test_a_failed_write_lets_nothing_in_and_costs_nothing(store, monkeypatch, commits):
    def failing(posting, *arguments):
        if commits:
            write(posting, *arguments)
        raise StoreUnavailable("the connection was lost")

    store.add_tenant("acme", budget=1)
    write = Posting.write
    async with servers(store, 1) as (server,):
        with monkeypatch.context() as outage:
            outage.setattr(Posting, "write", failing)
            with pytest.raises(Unavailable):
                await spend(server, 1, 100)
        await server.journal.flush()
        assert balance(store) == ("0", "0")
        assert await spend(server, 1, 100)


@pytest.mark.parametrize("period", ["month", "week", "day"])
def test_reading_one_balance_takes_no_more_work_among_many_tenants(tmp_path, period):
    def sqlites_steps():
        steps = []
        with store.database.read() as connection:
            connection.connection.set_progress_handler(lambda: steps.append(1), 1)
            assert read_balances(connection, [acme], time.time())["acme"].spent == Decimal("0.07")
        return len(steps)

    with closing(Store.open(tmp_path)) as store:
        store.add_tenant("acme", budget=1, budget_period=period)
        acme = store.tenant("acme")
        write_records(store, [costing(7)])
        alone = sqlites_steps()
        write_records(store, [costing(1, f"t{index}") for index in range(1000)])
        assert sqlites_steps() < 2 * alone
