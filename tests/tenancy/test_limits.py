import asyncio
import random
import signal

import pytest

from partywall.core.errors import RateLimited, SetupError, Unavailable
from partywall.tenancy.limits import Limiter, Permit, shared
from partywall.tenancy.limits.counters import LocalCounters
from partywall.tenancy.limits.shared import SharedCounters
from partywall.tenancy.tenants import Tenant, TenantSettings
from tests.support.driving import until
from tests.support.services import free_port


def tenant(name="acme", **settings):
    return Tenant(name, "active", TenantSettings(**settings), b"", 0, 0, 0)


async def acquire(limiter, tenant, tokens=1, tenants=None):
    permit = Permit(tenant, f"req-{random.getrandbits(64)}", tokens)
    try:
        await limiter.acquire(permit, tenants or {})
    except BaseException:
        limiter.settle(permit, None)
        raise
    return permit


@pytest.fixture
async def connect(valkey_server):
    opened = []

    async def connect(**options):
        opened.append(SharedCounters(valkey_server.url, **options))
        await opened[-1].start()
        return opened[-1]

    yield connect
    for counters in opened:
        await counters.close()


@pytest.fixture(params=["local", "shared"])
async def limiter(request, connect):
    return Limiter(LocalCounters() if request.param == "local" else await connect(), queue_limit=3)


async def test_both_counters_agree_and_no_minute_exceeds_a_limit(connect, valkey_server, monkeypatch):
    for script in ("_RESERVE", "_REFUND"):
        text = getattr(shared, script).replace("redis.call('TIME')", "redis.call('MGET', 's', 'us')")
        monkeypatch.setattr(shared, script, text)
    now, rng = 1_800_000_000.0, random.Random(1)
    local, remote = LocalCounters(lambda: now), await connect()
    granted, refused = [], 0
    for _ in range(600):
        now += rng.choice([0, 0.125, 0.5, 3, 11])
        valkey_server.client.mset({"s": int(now), "us": int(now % 1 * 1e6)})
        tokens = rng.randint(1, 200)
        standing = await local.reserve("acme", tokens, 10, 800)
        assert await remote.reserve("acme", tokens, 10, 800) == standing
        if standing.wait:
            refused += 1
            recent = [used for at, used in granted if at > now - 61]
            assert len(recent) >= 10 or sum(recent) + tokens > 800
            assert 0 < standing.wait <= 60
            continue
        unused = rng.choice([0, tokens // 2])
        for counters in (local, remote):
            counters.refund("acme", standing.second, 0, unused)
        granted.append((now, tokens - unused))
        recent = [used for at, used in granted if at > now - 60]
        assert len(recent) <= 10
        assert sum(recent) <= 800
    assert min(refused, len(granted)) > 100


async def test_the_wait_that_a_refusal_gives_is_just_enough():
    now = 0.5
    counters = LocalCounters(lambda: now)
    for _ in range(3):
        await counters.reserve("acme", 30, None, 100)
        now += 10
    now += (await counters.reserve("acme", 60, None, 100)).wait - 0.25
    assert (await counters.reserve("acme", 60, None, 100)).wait == 0.25
    now += 0.25
    assert (await counters.reserve("acme", 60, None, 100)).wait == 0


async def test_only_what_was_used_is_kept(limiter):
    acme = tenant(rpm=3, tpm=100)
    first = await acquire(limiter, acme, 80)
    with pytest.raises(RateLimited, match="100 tokens a minute is reached"):
        await acquire(limiter, acme, 30)
    with pytest.raises(RateLimited, match="lower max_tokens") as never:
        await acquire(limiter, acme, 101)
    assert never.value.retry_after is None
    limiter.settle(first, 20)
    limiter.settle(await acquire(limiter, acme, 80), None)
    assert (await acquire(limiter, acme, 70)).headers() == {
        "x-ratelimit-limit-requests": "3",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "1m0s",
        "x-ratelimit-limit-tokens": "100",
        "x-ratelimit-remaining-tokens": "10",
        "x-ratelimit-reset-tokens": "1m0s",
    }
    assert await acquire(limiter, tenant("globex", tpm=100), 100)


async def test_a_burst_waits_in_order_in_the_tenants_own_queue(limiter):
    acme = tenant(concurrency=1, rpm=100)
    running = await acquire(limiter, acme)
    first, gone, last = (asyncio.create_task(acquire(limiter, acme)) for _ in range(3))
    await until(lambda: limiter.queued() == {"acme": 3})
    with pytest.raises(Unavailable, match="concurrency limit"):
        await acquire(limiter, acme)
    assert await acquire(limiter, tenant("globex", concurrency=1))
    gone.cancel()
    limiter.settle(running, 1)
    permit = await first
    assert not last.done()
    limiter.settle(permit, 1)
    limiter.settle(await last, 1)
    assert limiter.queued() == {}
    assert (await acquire(limiter, acme)).standing.requests == 4


async def test_a_raised_limit_reaches_the_queue(limiter):
    tenants = {"acme": tenant(concurrency=1)}
    await acquire(limiter, tenants["acme"], tenants=tenants)
    waiting = asyncio.create_task(acquire(limiter, tenants["acme"], tenants=tenants))
    await until(limiter.queued)
    tenants["acme"] = tenant(concurrency=2)
    assert (await waiting).seated


@pytest.mark.parametrize("setting", ["rpm", "concurrency"])
async def test_a_request_cancelled_while_it_asks_holds_nothing(connect, setting):
    limiter, acme = Limiter(await connect(), 0), tenant(**{setting: 1})
    asking = asyncio.create_task(acquire(limiter, acme))
    await asyncio.sleep(0)
    asking.cancel()
    for _ in range(2):  # a round trip for the answer, and one for undoing it
        await acquire(limiter, tenant("globex", rpm=9))
    assert await acquire(limiter, acme)


async def test_a_seat_lasts_as_long_as_its_process(connect):
    holder, other = await connect(seat_ttl=1.5), await connect()
    assert await holder.enter("acme", "a", 1)
    await asyncio.sleep(1.6)
    assert not await other.enter("acme", "b", 1)
    await holder.close()
    assert await acquire(Limiter(other, 1), tenant(concurrency=1))


async def test_a_valkey_that_hangs_refuses_only_tenants_with_limits(connect, valkey_server, monkeypatch):
    monkeypatch.setattr(shared, "TIMEOUT", 0.5)
    limiter = Limiter(await connect(), 1)
    valkey_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(Unavailable, match="can't check your limits"):
        await acquire(limiter, tenant(rpm=5))
    assert await acquire(limiter, tenant())
    valkey_server.process.send_signal(signal.SIGCONT)
    assert (await acquire(limiter, tenant("globex", tpm=50), 7)).standing.tokens == 7


async def test_a_bad_address_stops_start_up():
    for url in ("hunter2", f"redis://:hunter2@127.0.0.1:{free_port()}"):
        with pytest.raises(SetupError, match="valkey_url") as caught:
            await Limiter.of(url, 1).counters.start()
        assert "hunter2" not in str(caught.value)
