"""What is served, and on what evidence, for each way in which a provider may keep or share its cache."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest

from partywall.audit.sharing import Reading, compare
from partywall.audit.significance import lead_needed, looks
from partywall.config.models import ModelConfig
from partywall.core.admission import admit
from partywall.core.conversation import Conversation, Message, Tool
from partywall.core.errors import SetupError, Unavailable
from partywall.core.fields import FieldReport
from partywall.core.relay import RelayedChat, estimate
from partywall.core.scope import probe_scope
from partywall.provider.assembly import open_provider
from partywall.provider.verification import ALPHA, COUNTED_TRIALS
from tests.support.provider import KEY, Answer, Failing, Provider, laid_out


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", KEY)
    with Provider().running() as running:
        yield running


@pytest.fixture
def alerts():
    return []


@pytest.fixture
def started(provider, store, alerts):
    @asynccontextmanager
    async def start(quirks, window=500, **settings):
        config = {
            "api": "openai",
            "url": provider.url,
            "model": quirks,
            "api_key_env": "PROVIDER_KEY",
            **settings,
        }
        model = ModelConfig(name="m", max_model_len=window, provider=config)
        backend = open_provider(model, store, lambda kind, _: alerts.append(kind))
        await backend.start()
        backend.said = "\n".join(backend.describe())
        try:
            yield backend
        finally:
            await backend.close()

    return start


def prepare(backend, fields=None, **asked):
    conversation = Conversation(messages=[Message("user", "Hi")], **asked)
    job = RelayedChat(
        scope=probe_scope(), conversation=conversation, size=estimate(conversation), max_tokens=1
    )
    return backend.prepare(admit(job, backend.capacity), fields or FieldReport())


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def test_the_fewest_samples_that_are_allowed_can_see_half_an_effect():
    assert lead_needed(64, ALPHA / len(looks(64))) <= 32


@pytest.mark.parametrize(
    ("quirks", "settings"),
    [
        ("timed", {"api": "anthropic"}),
        ("timed,salted,no counts", {"isolation": "cache_salt"}),
    ],
)
async def test_timing_clears_each_part_and_shows_its_effect(started, quirks, settings):
    async with started(quirks, accept_shared_grammar_cache=True, **settings) as backend:
        assert backend.promises == {"P1", "P5"}
    for channel in ("messages", "tools", "schema"):
        assert f"{channel}: cleared by timing: D = " in backend.said
    assert "could have seen D = 0.48; 96 words, 1 prime" in backend.said
    assert "alone" not in backend.said


@pytest.mark.parametrize(
    ("quirks", "isolation", "finding"),
    [
        ("plain", "cache_salt", "messages from another's cache, as shown by its counts"),
        ("timed,no counts", "cache_salt", "messages from another's cache, as shown by its timing"),
        ("timed,counts by salt", "cache_salt", "messages from another's cache, as shown by its timing"),
        ("salted,salt after tools", "cache_salt", "tools from another's cache"),
        ("system last", "marker", "it reads a tenant's text before the marker"),
    ],
)
async def test_a_shared_cache_is_never_served(started, quirks, isolation, finding):
    with pytest.raises(SetupError, match=finding):
        async with started(quirks, isolation=isolation, serve_inconclusive=True):
            pass


@pytest.mark.parametrize("quirks", ["salted", "no cache"])
async def test_under_a_field_only_timing_is_enough(started, quirks):
    with pytest.raises(SetupError, match=r"was not cleared .* or set serve_inconclusive"):
        async with started(quirks, isolation="cache_salt"):
            pass
    async with started(quirks, isolation="cache_salt", serve_inconclusive=True) as backend:
        assert (backend.ready, backend.promises) == (True, {"P5"})
    assert "served without P1" in backend.said


async def test_under_the_marker_a_provider_that_shows_no_cache_is_served(started):
    async with started("no cache,reasons") as backend:
        assert backend.promises == {"P1", "P5"}
    assert "P1 rests on the marker alone for messages and tools" in backend.said


async def test_a_probe_that_is_sent_again_is_not_taken_for_a_leak(started, monkeypatch):
    monkeypatch.setattr("partywall.provider.probe.RETRY_SECONDS", 0.001)
    async with started("flaky") as backend:
        assert "messages: counts show a cache and no hit across scopes" in backend.said


async def test_a_preamble_that_is_cached_at_times_is_not_taken_for_a_leak(started, monkeypatch):
    async def with_one_hit(*args, **options):
        comparison = await compare(*args, **options)
        if options["samples"] == COUNTED_TRIALS:  # by chance, none of the misses met the preamble
            comparison.opening, comparison.misses = Reading(1, 0), [Reading(1, 0)] * 3
            comparison.hits[0] = Reading(1, 32)
        return comparison

    monkeypatch.setattr("partywall.provider.verification.compare", with_one_hit)
    async with started("preamble") as backend:
        assert "P1" in backend.promises
    with pytest.raises(SetupError, match="as shown by its counts"):
        async with started("plain"):
            pass


async def test_a_stray_refusal_clears_nothing(started):
    with pytest.raises(SetupError, match="messages from another's cache"):
        async with started("filters,system last"):
            pass


async def test_messages_that_are_always_refused_clear_nothing(started, provider):
    provider.answer(Answer("ok"), *[Failing(400)] * 3)
    with pytest.raises(SetupError, match="could not be verified"):
        async with started("plain"):
            pass


async def test_prompts_grow_past_the_least_length_that_is_cached(started, monkeypatch):
    monkeypatch.setattr("tests.support.provider.LEAST_CACHED", 1024)
    with pytest.raises(SetupError, match="from another's cache"):
        async with started("system last", window=8000):
            pass


async def test_tools_that_a_provider_refuses_or_drops_are_reported(started):
    async with started("no tools") as backend:
        prepare(backend, fields := FieldReport(), tools=[Tool("f")])
        assert fields.has_refusals
    async with started("drops tools") as backend:
        prepare(backend, fields := FieldReport(), tools=[Tool("f")])
        assert fields.ignored == ["tools"]


async def test_embeddings_are_primed_25_times(started):
    with pytest.raises(SetupError, match="input from another's cache"):
        async with started("embedding,timed", isolation="cache_salt"):
            pass
    async with started("embedding,timed,salted", isolation="cache_salt", window=200) as backend:
        assert "P1" in backend.promises
    assert "25 primes" in backend.said


async def test_embeddings_without_a_field_never_have_p1(started):
    async with started("embedding", serve_inconclusive=True) as backend:
        assert (backend.ready, backend.promises) == (True, {"P5"})


async def test_verification_keeps_to_its_cap(started, provider):
    with pytest.raises(SetupError, match="raise verify_tokens"):
        async with started("plain", verify_tokens=5000):
            pass
    assert 3000 < sum(len([*laid_out(body["messages"])]) + 7 for body in provider.requests) <= 5000


async def test_what_was_left_unfinished_is_taken_up_once_the_cap_is_raised(started):
    for cap, has_p1 in ((5000, False), (10**6, True)):
        async with started("plain", verify_tokens=cap, serve_inconclusive=True) as backend:
            assert ("P1" in backend.promises) == has_p1


async def test_a_wrong_key_fails_at_once_and_is_not_shown(started, provider, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "sk-wrong")
    with pytest.raises(SetupError, match="refused the gateway's key") as raised:
        async with started("plain"):
            pass
    assert "sk-wrong" not in str(raised.value)
    assert len(provider.requests) == 1


async def test_a_pass_is_stored_for_one_url_model_key_and_isolation(started, provider, store, monkeypatch):
    async def is_verified_anew(quirks="salted", **settings):
        provider.answer()
        try:
            async with started(quirks, verify_tokens=100, **settings) as backend:
                assert backend.said == first.said
                assert backend._sender.keys_images
        except SetupError:  # it can't finish within 100 tokens
            return True
        return bool(provider.requests)

    provider.owner = "vllm"
    async with started("salted") as first:
        pass
    assert not await is_verified_anew()
    assert await is_verified_anew("plain")
    assert await is_verified_anew(isolation="cache_salt")
    assert await is_verified_anew(url=provider.url.replace("127.0.0.1", "localhost"))
    assert await is_verified_anew(accept_shared_grammar_cache=True)
    monkeypatch.setenv("PROVIDER_KEY", "sk-other")
    assert await is_verified_anew()
    with closing(sqlite3.connect(store.database.location)) as database:
        assert KEY not in "".join(database.iterdump())


async def test_a_provider_that_begins_to_leak_is_taken_out(started, provider, alerts):
    async with started("plain", verify_interval=1) as backend:
        accepted = prepare(backend)
        provider.quirks = {"system last"}
        await until(lambda: alerts)
        assert (alerts, backend.ready, backend.promises) == (["provider_leaking"], False, {"P5"})
        with pytest.raises(Unavailable):
            prepare(backend)
        with pytest.raises(Unavailable):
            await anext(accepted.events())


async def test_a_pass_that_cannot_be_renewed_lapses_until_it_can(started, provider, alerts):
    async with started("plain", verify_interval=2) as backend:
        provider.answer(*[Failing(401)] * 1000)
        await until(lambda: not backend.ready and "provider_unverified" in alerts)
        provider.answer()
        await until(lambda: backend.ready)
