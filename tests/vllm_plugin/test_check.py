"""The operator's check, on the stand-in engine: sound, and with each promise broken."""

from dataclasses import replace
from threading import Lock

import pytest

from partywall.core.errors import SetupError
from partywall.vllm_plugin.check import check_promises
from partywall.vllm_plugin.settings import Settings
from tests.vllm_plugin.engine import PAGE, WINDOW, StandIn
from tests.vllm_plugin.scenarios import POOL, SETTINGS


class Replica:
    def __init__(self, settings, alter=lambda salt: salt, zeroed=True):
        self.engine, self.alter, self.zeroed = StandIn(replace(settings, spare_pages=1), POOL), alter, zeroed
        self.lock = Lock()

    def declare(self, settings):
        self.engine.declare(settings.prefixes)

    def window(self):
        return WINDOW

    def status(self):
        promises = ["P4"] if self.zeroed else []
        return {"mode": "full", "page_size": PAGE, "pool": POOL * PAGE, "promises": promises, "zeroing": "no"}

    def cached_tokens(self, salt, ids):
        with self.lock:
            return self.engine.run(self.alter(salt).encode(), ids)


def exceptions(replica, settings=SETTINGS):
    results = check_promises(replica, settings, replica.declare)
    assert [result.promise for result in results] == ["P1", "P2", "P4", "P6"]
    return {result.promise: result.verdict for result in results if result.verdict != "holds"}


@pytest.mark.parametrize("settings", [SETTINGS, Settings()], ids=["declared", "none declared"])
def test_a_sound_replica_passes(settings):
    replica = Replica(settings)
    assert exceptions(replica, settings) == {}
    assert replica.engine.ledger.sizes()["pinned"]


@pytest.mark.parametrize("settings", [SETTINGS, Settings()], ids=["declared", "none declared"])
def test_a_made_up_prefix_is_disclosed(settings):
    replica = Replica(settings)
    *_, tax = check_promises(replica, settings, replica.declare)
    assert ("made up" in tax.evidence) == (not settings.prefixes)


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        ({"settings": SETTINGS, "alter": lambda salt: replace(salt, digest=bytes(32))}, "P1 P2"),
        ({"settings": replace(SETTINGS, eviction="pooled")}, "P2"),
        ({"settings": SETTINGS, "zeroed": False}, "P4"),
        ({"settings": replace(SETTINGS, prefixes=SETTINGS.prefixes[:1])}, "P6"),
    ],
)
def test_a_broken_promise_fails(fault, broken):
    assert exceptions(Replica(**fault)) == dict.fromkeys(broken.split(), "FAILS")


def test_pooled_eviction_that_was_asked_for_is_no_failure():
    pooled = replace(SETTINGS, eviction="pooled")
    assert exceptions(Replica(pooled), pooled) == {"P2": "not offered"}


def test_a_prefix_that_is_lost_in_the_flood_fails():
    class Evicting(Replica):
        def cached_tokens(self, salt, ids):
            if len(ids) == WINDOW - 1:
                with self.lock:
                    self.engine.declare([])
            return super().cached_tokens(salt, ids)

    assert exceptions(Evicting(SETTINGS)) == {"P6": "FAILS"}


def test_a_window_that_holds_no_page_is_a_mistake_and_no_verdict():
    replica = Replica(SETTINGS)
    replica.window = lambda: PAGE + 1
    with pytest.raises(SetupError, match="raise max_model_len"):
        exceptions(replica)
