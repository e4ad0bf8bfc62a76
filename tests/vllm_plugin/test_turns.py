"""The order of turns alone. `turn_scenarios` has it beside a ledger and a scheduler."""

from partywall.core.salt import Salt
from partywall.vllm_plugin.claims import BlockClaim, Room
from partywall.vllm_plugin.turns import TURN, Turns
from tests.vllm_plugin.scenarios import salt


def claims(turns, name, count, pages=10, running=False, **fields):
    made = [BlockClaim(Salt.parse(salt(name)), [1], pages=pages, **fields) for _ in range(count)]
    for claim in made:
        turns.add(claim)
        if running:
            turns.started(claim)
    return made


def offers(turns, free, per_tenant=100):
    turns.next_step(is_decoding=True)
    return turns.offers(Room(total=100, free=free, per_tenant=per_tenant))


def test_whoever_holds_least_goes_next():
    turns = Turns(seats=32)
    claims(turns, "acme", 3, running=True)
    claims(turns, "globex", 1, running=True)
    acme, globex, initech = (claims(turns, name, 5) for name in ("acme", "globex", "initech"))
    assert offers(turns, free=60) == [initech[0], initech[1], globex[0], initech[2], globex[1], initech[3]]
    assert offers(turns, free=100)[6] is acme[0]


def test_a_tenant_at_its_limit_holds_up_no_other():
    turns = Turns(seats=32)
    acme, globex = claims(turns, "acme", 5, pages=20), claims(turns, "globex", 5)
    assert set(offers(turns, free=100, per_tenant=50)) == {*acme[:2], *globex}


def test_the_newest_sequence_of_the_tenant_that_holds_most_is_paused_after_a_turn_of_decoding():
    turns, full = Turns(seats=32), Room(total=100, free=0, per_tenant=100)
    claims(turns, "acme", 3, running=True)
    globex = claims(turns, "globex", 2, pages=35, running=True)
    claims(turns, "initech", 1)
    for is_decoding in [False] * TURN + [True] * TURN:
        assert turns.victim(full) is None
        turns.next_step(is_decoding=is_decoding)
    assert turns.victim(full) is globex[1]


def test_a_tenants_next_request_waits_until_its_replay_has_ended():
    turns = Turns(seats=32)
    (replay,), later = claims(turns, "acme", 1, replays=True), claims(turns, "acme", 1)
    assert offers(turns, free=100) == [replay]
    turns.started(replay)
    assert offers(turns, free=90) == []
    turns.remove(replay)
    assert offers(turns, free=100) == later
