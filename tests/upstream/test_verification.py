"""No replica serves until it has shown that it keeps scopes apart."""

import asyncio

import pytest

from partywall.core.errors import SetupError, Unavailable, UpstreamFault
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salt
from partywall.core.scope import TenantPolicy
from tests.support.driving import PROMPT, ask, scope_of, stream, until
from tests.support.stand_in import REPLY

LEAKS = [("vllm", "ignores salts"), ("sglang", "ignores salts"), ("llama.cpp", "RAM cache")]
PLUGIN = {"salt": "pw1", "promises": ["P2", "P4", "P6"], "page_size": 16, "zeroing": "read back"}


def states(backend):
    return [replica.state for replica in backend.replicas]


@pytest.mark.parametrize(("kind", "fault"), LEAKS)
async def test_a_replica_that_leaks_never_gets_a_request(kind, fault, engine, gateway, alerts):
    sound, leaking = await engine(kind), await engine(kind, fault)
    backend = await gateway(sound, leaking)
    for number in range(20):
        await ask(backend, f"tenant-{number}")
    assert (len(sound.tenant_requests), len(leaking.tenant_requests)) == (20, 0)
    ((alert_kind, message),) = alerts
    assert alert_kind == "upstream_leaking"
    assert f"{leaking.url} takes no requests. It served one scope from another's cache: start it" in message


@pytest.mark.parametrize(
    ("kind", "faults", "reason"),
    [
        *((kind, [fault], "another's cache") for kind, fault in LEAKS),
        ("vllm", ["ignores salts", "no counts", "slow misses"], "another's cache"),
        ("llama.cpp", ["never clears"], "the order to clear it"),
        ("vllm", ["never hits"], "no cache hit even within one scope.*serve_inconclusive"),
        ("vllm", ["no counts"], "--enable-prompt-tokens-details"),
        ("vllm", ["other tokenizer"], "another tokenizer"),
        ("sglang", ["cuts the prompt"], "cut or changed"),
    ],
)
async def test_start_up_stops_with_the_reason_when_no_replica_passes(kind, faults, reason, engine, gateway):
    with pytest.raises(SetupError, match=reason):
        await gateway(await engine(kind, *faults, window=64))


@pytest.mark.parametrize("faults", [["no counts", "slow misses"], ["cache off"]])
async def test_timing_or_a_cache_that_is_off_will_do(faults, engine, gateway):
    assert "P1" in (await gateway(await engine("vllm", *faults, window=64))).promises


@pytest.mark.parametrize(
    ("kind", "keeps", "block"),
    [
        ("vllm", "last block only", 16),
        ("vllm", "last block only", 528),
        ("vllm", "second sight", 16),
        ("sglang", "end only", 1),
    ],
)
async def test_a_cache_that_resumes_only_at_a_prompts_end_is_verified(kind, keeps, block, engine, gateway):
    async def start(*faults, **settings):
        replica = await engine(kind, keeps, *faults, **settings)
        replica.block = block
        return replica

    assert "P1" in (await gateway(await start())).promises
    with pytest.raises(SetupError, match="another's cache"):
        await gateway(await start("ignores salts"), serve_inconclusive=True)
    connector = []
    backend = await gateway(await start(connector=connector), await start(connector=connector))
    assert sorted(states(backend)) == ["leaking", "serving"]


async def test_an_inconclusive_replica_serves_on_the_operators_word_without_p1(engine, gateway, alerts):
    backend = await gateway(await engine("vllm", "never hits"), serve_inconclusive=True)
    assert (await ask(backend)).text == REPLY
    assert backend.promises == {"P5"}
    assert [kind for kind, _ in alerts] == ["upstream_unverified"]
    with pytest.raises(SetupError, match="another's cache"):
        await gateway(await engine("vllm", "ignores salts"), serve_inconclusive=True)


async def test_a_cache_that_replicas_share_unsalted_takes_one_out(engine, gateway, alerts):
    connector = []
    backend = await gateway(*[await engine("vllm", connector=connector) for _ in range(2)])
    assert sorted(states(backend)) == ["leaking", "serving"]
    assert "shares a cache with" in alerts[0][1]


@pytest.mark.parametrize(
    ("kind", "faults", "reason"),
    [
        ("sglang", [], "drops the salt.*--disable-radix-cache"),
        ("llama.cpp", ["pooling cache"], "another's cache"),
    ],
)
async def test_a_route_that_drops_the_salt_must_have_no_cache(kind, faults, reason, engine, gateway):
    with pytest.raises(SetupError, match=reason):
        await gateway(await engine(kind, *faults, window=64), task="embed", serve_inconclusive=True)


async def test_a_leak_that_begins_later_is_found_and_its_requests_are_cut(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica, verify_interval=0.05)
    replica.hold_after = 1
    async with stream(backend) as events:
        await anext(events)
        replica.faults = {"ignores salts"}
        with pytest.raises(UpstreamFault):
            await anext(events)
    assert not backend.ready
    with pytest.raises(Unavailable):
        await ask(backend)


@pytest.mark.parametrize(("kind", "fault"), LEAKS)
async def test_a_restart_between_two_health_checks_is_verified(kind, fault, engine, gateway):
    replica = await engine(kind)
    backend = await gateway(replica)
    replica.faults, replica.boot = {fault}, replica.boot + 1
    await until(lambda: states(backend) == ["leaking"])

    replica.faults = set()
    await replica.stop()
    await replica.start()
    await until(lambda: backend.ready)
    assert (await ask(backend)).text == REPLY


async def test_a_failed_health_check_does_not_clear_a_leak(engine, gateway):
    sound, leaking = await engine("vllm"), await engine("vllm", "ignores salts")
    backend = await gateway(sound, leaking)
    leaking.faults = {"unhealthy"}
    await until(lambda: states(backend)[1] == "down")
    leaking.faults = set()  # a leak that comes and goes, which the next check would miss
    await until(lambda: states(backend)[1] not in ("down", "verifying"))
    assert states(backend) == ["serving", "leaking"]

    await leaking.stop()
    await until(lambda: states(backend)[1] == "down" and "reached" in backend.replicas[1].reason)
    await leaking.start(leaking.boot)  # as SGLang does with --random-seed
    await until(lambda: states(backend)[1] not in ("down", "verifying"))
    assert states(backend) == ["serving", "serving"]


async def test_a_wedged_replica_does_not_hold_up_the_start(engine, gateway):
    sound, wedged = await engine("vllm"), await engine("vllm", "wedged")
    backend = await asyncio.wait_for(gateway(sound, wedged, start_timeout=0.1), 15)
    assert states(backend) == ["serving", "verifying"]


async def test_a_plugin_that_keeps_nothing_gets_advice_that_fits(engine, gateway):
    replica = await engine("vllm", "never hits")
    replica.plugin = PLUGIN
    with pytest.raises(SetupError, match="lower working_share"):
        await gateway(replica)


async def test_a_serving_replica_that_stays_inconclusive_goes_out_and_can_return(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica, verify_interval=0.05)
    replica.faults = {"500"}
    await until(lambda: states(backend) == ["unverified"])
    replica.faults = set()
    await until(lambda: backend.ready)


async def test_a_broken_peer_does_not_take_a_sound_replica_out(engine, gateway):
    sound, broken = await engine("vllm"), await engine("vllm")
    backend = await gateway(sound, broken)
    broken.faults, sound.boot = {"500"}, sound.boot + 1
    await until(
        lambda: backend.replicas[0].facts.boot == str(sound.boot) and states(backend)[0] != "verifying"
    )
    assert states(backend)[0] == "serving"


async def test_a_replica_that_returns_with_a_shorter_window_stays_out(engine, gateway):
    replica = await engine("vllm")
    backend = await gateway(replica)
    replica.window = 1024
    await until(lambda: states(backend) == ["unverified"])
    assert "serves 1024 tokens, and the gateway admits 2048" in backend.replicas[0].reason


async def test_operators_mistakes_are_named(engine, gateway, monkeypatch):
    replica = await engine("vllm", key="sesame")
    with pytest.raises(SetupError, match=r"HTTP 401.*api_key_env"):
        await gateway(replica)
    with pytest.raises(SetupError, match="must name an environment variable"):
        await gateway(replica, api_key_env="UPSTREAM_KEY")
    monkeypatch.setenv("UPSTREAM_KEY", "sesame\n")
    with pytest.raises(SetupError, match=r"/props with HTTP 404.*`kind`"):
        await gateway(replica, api_key_env="UPSTREAM_KEY", kind="llama.cpp")
    with pytest.raises(SetupError, match="doesn't list other"):
        await gateway(replica, api_key_env="UPSTREAM_KEY", model="other")
    assert (await gateway(replica, api_key_env="UPSTREAM_KEY")).ready
    await replica.stop()
    with pytest.raises(SetupError, match="can't be reached"):
        await gateway(replica, start_timeout=0.1)


async def test_only_promises_that_every_replica_has_confirmed_are_reported(engine, gateway):
    replica, plain = await engine("vllm"), await engine("vllm")
    replica.plugin = PLUGIN
    backend = await gateway(replica)
    await backend.set_tenants([TenantPolicy("acme")])
    await backend.set_prefixes([SharedPrefix(tuple(PROMPT))])
    assert backend.promises == {"P1", "P2", "P4", "P5"}  # it says P6, but the prefix is cold
    assert backend.shared_tokens(SharedPrefix(tuple(PROMPT))) == 0
    replica.pinned = [PROMPT]
    await backend.set_prefixes([SharedPrefix(tuple(PROMPT))])
    assert backend.promises == {"P1", "P2", "P4", "P5", "P6"}
    assert backend.shared_tokens(SharedPrefix(tuple(PROMPT[:40]))) == 32

    await ask(backend)
    assert Salt.parse(replica.tenant_requests[0]["cache_salt"]).digest == scope_of("acme").digest
    assert "P2" not in (await gateway(replica, spill_over=True)).promises
    assert (await gateway(replica, plain)).promises == {"P1", "P5"}
    replica.plugin = PLUGIN | {"salt": "pw2"}
    assert (await gateway(replica)).promises == {"P1", "P5"}
