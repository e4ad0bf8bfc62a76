import pytest

from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salter
from partywall.core.scope import PROBE_TENANT, TenantPolicy, probe_scope
from partywall.vllm_plugin.settings import Settings
from tests.vllm_plugin.all_scenarios import SCENARIOS
from tests.vllm_plugin.engine import PAGE, StandIn
from tests.vllm_plugin.scenarios import COMMON, POOL, PREFIXES, SETTINGS, flood, salt, text


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_promise(scenario):
    scenario(StandIn)


def test_a_pool_too_small_for_the_window_and_the_prefixes_is_refused():
    StandIn(SETTINGS, 6 + 16)
    with pytest.raises(SetupError, match="pool of 336 tokens can't hold the window of 256 tokens beside 96"):
        StandIn(SETTINGS, 6 + 15)


def test_prefixes_that_are_refused_leave_the_old_ones_in_place():
    engine = StandIn(SETTINGS, POOL)
    with pytest.raises(SetupError, match="fills the window"):
        engine.declare([SharedPrefix(tuple(text(1, 16)))])
    with pytest.raises(SetupError, match="take 112 tokens in pages of 16, and the replica has room for 96"):
        engine.declare([SharedPrefix(tuple(text(1, 7)))])
    assert engine.run(None, COMMON) == 4 * PAGE


def test_the_pinned_room_is_what_was_set_or_else_what_the_file_needs():
    for settings, pages in [({}, 6), ({"spare_pages": 2}, 8), ({"pinned_tokens": 150, "spare_pages": 2}, 10)]:
        assert StandIn(Settings(PREFIXES, **settings), POOL).ledger.sizes()["pinned_room"] == pages * PAGE
    with pytest.raises(SetupError, match=r"take 96 tokens .* room for 80"):
        StandIn(Settings(PREFIXES, pinned_tokens=80), POOL)


def test_a_prefix_shorter_than_a_page_holds_nothing_up():
    assert StandIn(Settings((SharedPrefix((1, 2, 3)),)), POOL).run(None, [1, 2, 3, 4]) == 0


@pytest.mark.parametrize("cache_tokens", [None, 10**6])
def test_verification_and_tenants_each_keep_room_to_hit(cache_tokens):
    tenants = [TenantPolicy("acme", cache_tokens=cache_tokens), PROBE_TENANT]
    engine, prompt = StandIn(SETTINGS, POOL), text(1, 15, 1)
    probe, acme = Salter(tenants, ()).salt(probe_scope()), salt("acme", tenants)
    assert [engine.run(each, prompt) for each in (probe, acme)] == [0, 0]
    flood(engine, "acme", tenants=tenants)
    assert [engine.run(each, prompt) for each in (probe, acme, acme)] == [15 * PAGE, 0, 15 * PAGE]


@pytest.mark.parametrize(("eviction", "promises"), [("reserved", "P2 P6"), ("pooled", "P6")])
def test_the_ledger_claims_only_the_promises_that_hold(eviction, promises):
    assert StandIn(Settings(PREFIXES, eviction), POOL).ledger.promises == set(promises.split())
