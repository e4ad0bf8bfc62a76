"""Affinity, spill-over, fairness, retries and draining."""

import asyncio
from contextlib import ExitStack

import pytest
from pydantic import ValidationError

from partywall.config.upstream import UpstreamConfig
from partywall.core.errors import Unavailable, UpstreamFault
from tests.support.driving import KINDS, ask, scope_of, stream, until
from tests.support.stand_in import REPLY


@pytest.fixture
async def pair(engine):
    return [await engine("vllm"), await engine("vllm")]


def counts(replicas):
    return [len(replica.tenant_requests) for replica in replicas]


async def home_first(backend, replicas):
    await ask(backend)
    return sorted(replicas, key=lambda replica: not replica.tenant_requests)


async def test_a_scope_has_one_home_that_all_gateways_agree_on(pair, gateway):
    one, another = await gateway(*pair), await gateway(*reversed(pair))
    for number in range(24):
        await ask(one, f"tenant-{number}")
        assert (await ask(another, f"tenant-{number}")).cached > 0
    assert min(counts(pair)) > 0


@pytest.mark.parametrize(
    ("has_p2", "spill_over", "spills"),
    [(False, None, True), (False, False, False), (True, None, False), (True, True, True)],
)
async def test_spill_over_is_opt_in_where_it_would_give_up_p2(has_p2, spill_over, spills, pair, gateway):
    for replica in pair:
        replica.hold_after = 0
        replica.plugin = {"salt": "pw1", "promises": ["P2"], "page_size": 16} if has_p2 else None
    backend = await gateway(*pair, spill_over=spill_over)
    requests = [asyncio.create_task(ask(backend)) for _ in range(11)]
    await until(lambda: sum(counts(pair)) == 11)
    assert sorted(counts(pair)) == ([1, 10] if spills else [0, 11])
    for replica in pair:
        replica.go_on.set()
    await asyncio.gather(*requests)


async def test_a_flood_delays_another_tenant_by_a_turn_and_fills_only_its_own_queue(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica, concurrency=1, max_queue=48)
    replica.hold_after = 0
    requests = [asyncio.create_task(ask(backend, "flood")) for _ in range(24)]
    await until(lambda: replica.active)
    with pytest.raises(Unavailable, match="queue is full"):
        await ask(backend, "flood")
    requests.append(asyncio.create_task(ask(backend, "quiet")))
    await until(lambda: backend._fleet.router.waiting == 24)
    replica.go_on.set()
    await asyncio.gather(*requests)
    salts = [body["cache_salt"] for body in replica.tenant_requests]
    assert salts.index(scope_of("quiet").digest.hex()) <= 2


@pytest.mark.parametrize(("kind", "replicas"), [("vllm", 1), ("vllm", 2), ("llama.cpp", 1)])
async def test_two_tenants_long_requests_leave_a_seat_for_a_third(kind, replicas, engine, gateway):
    fleet = [await engine(kind, slots=8) for _ in range(replicas)]
    backend = await gateway(*fleet, concurrency=256 if kind == "llama.cpp" else 8)
    for replica in fleet:
        replica.hold_after = 0
    requests = [asyncio.create_task(ask(backend, name)) for _ in range(12) for name in ("acme", "globex")]
    await until(lambda: sum(counts(fleet)) + backend._fleet.router.waiting == 24)
    assert counts(fleet) == [7] * replicas
    await ask(backend, "initech", max_tokens=1)  # the stand-in holds only longer replies
    for replica in fleet:
        replica.go_on.set()
    await asyncio.gather(*requests)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_killed_replica_loses_no_request_that_had_not_started(kind, engine, gateway, alerts):
    victim, survivor = await engine(kind), await engine(kind)
    backend = await gateway(victim, survivor, concurrency=2, spill_over=False)
    victim.hold_after = 0
    requests = [asyncio.create_task(ask(backend, f"tenant-{number}")) for number in range(40)]
    await until(lambda: victim.active == 2)
    await victim.stop()
    assert [reply.text for reply in await asyncio.gather(*requests)] == [REPLY] * 40
    await until(lambda: alerts)
    assert alerts[0][0] == "upstream_down"


async def test_a_reply_that_has_begun_is_not_tried_again(pair, gateway):
    backend = await gateway(*pair)
    home, other = await home_first(backend, pair)
    home.hold_after = 1
    async with stream(backend) as events:
        await anext(events)
        await home.stop()
        with pytest.raises(UpstreamFault, match="broke the connection"):
            await anext(events)
    assert not other.tenant_requests


async def test_an_error_before_the_first_token_is_tried_once_on_each_replica(pair, gateway):
    backend = await gateway(*pair)
    home, other = await home_first(backend, pair)
    home.faults = {"500"}
    assert (await ask(backend)).text == REPLY
    other.faults = {"500"}
    with pytest.raises(UpstreamFault):
        await ask(backend)
    assert counts([home, other]) == [3, 2]


async def test_a_frozen_replica_hangs_no_request(pair, gateway):
    backend = await gateway(*pair, health_timeout=2)
    home, _ = await home_first(backend, pair)
    home.faults = {"frozen"}
    assert (await ask(backend)).text == REPLY


async def test_a_host_that_vanishes_hangs_no_request(engine, gateway, monkeypatch):
    monkeypatch.setattr("partywall.link.CONNECT_TIMEOUT", 0.5)  # as by default, below health_timeout
    pair = [await engine("llama.cpp"), await engine("llama.cpp")]
    backend = await gateway(*pair, health_timeout=2)
    home, _ = await home_first(backend, pair)
    home.hold_after = 0
    request = asyncio.create_task(ask(backend))
    await until(lambda: home.active)
    with ExitStack() as outage:
        async with backend._supervisors[backend.replicas[pair.index(home)]]._checking:  # between two checks
            outage.enter_context(home.off_the_network())
        assert (await asyncio.wait_for(request, 15)).text == REPLY


async def test_waiting_requests_are_refused_when_the_last_replica_goes(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica, concurrency=1)
    replica.hold_after = 0
    requests = [asyncio.create_task(ask(backend)) for _ in range(8)]
    await until(lambda: replica.active)
    await replica.stop()
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert all(isinstance(outcome, Unavailable | UpstreamFault) for outcome in outcomes)


@pytest.mark.parametrize("how", ["by the operator", "by its health check"])
async def test_a_draining_replica_finishes_its_requests_and_gets_no_more(how, pair, gateway):
    backend = await gateway(*pair)
    home, other = await home_first(backend, pair)
    (draining,) = [replica for replica in backend.replicas if replica.url == home.url]
    home.hold_after = 1
    running = asyncio.create_task(ask(backend))
    await until(lambda: home.active)
    if how == "by the operator":
        backend.drain(draining.url, True)
    else:
        home.faults = {"unhealthy"}
    await until(lambda: not draining.serving)
    await ask(backend)
    home.go_on.set()
    assert (await running).text == REPLY
    assert counts([home, other]) == [2, 1]


def test_urls_are_read_as_people_paste_them():
    config = UpstreamConfig(kind="vllm", urls=["http://a:1/v1/", " https://b/pool/v1", "http://[::1]:2/"])
    assert config.urls == ["http://a:1", "https://b/pool", "http://[::1]:2"]


@pytest.mark.parametrize(
    ("urls", "problem"),
    [
        (["localhost:8000"], "http://HOST:PORT"),
        (["http://a:port"], "Port"),
        (["http://user:word@a"], "api_key_env"),
        (["http://a:1", "http://a:1/v1"], "listed twice"),
    ],
)
def test_a_bad_url_is_refused(urls, problem):
    with pytest.raises(ValidationError, match=problem):
        UpstreamConfig(kind="vllm", urls=urls)
