"""The reduced mode's ledger alone. Its scenarios need vLLM's scheduler: see test_real_scheduler."""

import pytest

from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salt
from partywall.vllm_plugin.claims import BlockClaim
from partywall.vllm_plugin.reduced import WARMING_ATTEMPTS, Geometry, ReducedLedger
from tests.vllm_plugin.engine import PAGE, WINDOW, Pool
from tests.vllm_plugin.scenarios import ACME_ONLY, COMMON, SETTINGS, salt

KEY = PAGE // 2


class Hybrid:
    """One group of attention pages and one of states."""

    def __init__(self, settings=SETTINGS, blocks=40):
        self.pool, self.pages = Pool(blocks), []
        geometry = Geometry(PAGE, KEY, blocks, page_blocks=2, request_blocks=18)
        self.ledger = ReducedLedger(self.pool, settings, geometry, window=WINDOW)

    def warm(self, pages):
        for _ in range(pages):
            claim = self.ledger.warming()
            page, state = self.pool.allocate(), self.pool.allocate()
            self.pages.append(page)
            self.ledger.end(claim, [(claim.shared[-1], block) for block in (*self.pages, state)], 0)
            self.pool.free_blocks([page, state])

    def shared(self, name, ids):
        claim = BlockClaim(Salt.parse(salt(name)), ids)
        self.ledger.look_up(claim)
        return len(claim.shared) * KEY


def test_it_is_warm_once_each_page_and_its_state_are_pinned():
    hybrid = Hybrid()
    hybrid.warm(5)
    assert not hybrid.ledger.warm
    hybrid.warm(1)
    assert hybrid.ledger.warm
    assert (len(hybrid.pool.free), hybrid.ledger.promises) == (40 - 12, {"P6"})


def test_a_barrier_stands_only_where_a_state_is_pinned_for_the_reader():
    hybrid = Hybrid()
    hybrid.warm(6)
    assert [hybrid.shared(name, ACME_ONLY) for name in ("acme", "globex")] == [6 * PAGE, 4 * PAGE]
    assert hybrid.shared("acme", COMMON[: 2 * PAGE + KEY + 1]) == 2 * PAGE


def test_a_page_that_cannot_be_pinned_withdraws_p6_and_holds_nothing_up():
    hybrid = Hybrid()
    hybrid.warm(2)
    for _ in range(WARMING_ATTEMPTS):
        assert hybrid.ledger.promises == {"P6"}
        hybrid.ledger.end(hybrid.ledger.warming(), [], 0)
    assert (hybrid.ledger.promises, hybrid.ledger.warm, hybrid.ledger.warming()) == (set(), True, None)
    assert hybrid.shared("acme", ACME_ONLY) == 2 * PAGE


def test_a_dropped_prefix_frees_its_blocks_and_keeps_those_of_the_rest():
    hybrid = Hybrid()
    hybrid.warm(6)
    hybrid.ledger.set_prefixes([SharedPrefix(tuple(COMMON))])
    assert (len(hybrid.pool.free), hybrid.ledger.warm) == (40 - 8, True)
    assert hybrid.shared("acme", ACME_ONLY) == 4 * PAGE


def test_prefixes_beyond_the_pinned_room_are_refused():
    with pytest.raises(SetupError, match="take 112 tokens in pages of 16, and the replica has room for 96"):
        Hybrid().ledger.set_prefixes([SharedPrefix(tuple(ACME_ONLY + COMMON[:PAGE]))])


def test_pins_that_leave_no_room_for_a_window_are_refused():
    Hybrid(blocks=30)
    with pytest.raises(SetupError, match="29 blocks can't hold the 18 of one window beside 12"):
        Hybrid(blocks=29)
