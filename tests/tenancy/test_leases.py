from concurrent.futures import ThreadPoolExecutor

from partywall.tenancy.leases import Leases


def test_one_of_many_gets_a_name(any_store):
    leases = Leases(any_store, ttl=600)
    with ThreadPoolExecutor(4) as pool:
        (tenure,) = filter(None, pool.map(leases.acquire, ["slot_1"] * 8))
    assert leases.acquire("slotX1")
    assert tenure.held
    assert leases.held("slot_") == ["slot_1"]
    leases.release([tenure])
    assert not tenure.held
    assert leases.acquire("slot_1")


def test_a_lapsed_tenure_carries_on_only_if_no_one_came_between(any_store):
    lapsing, lasting = Leases(any_store, ttl=-1), Leases(any_store, ttl=600)
    untouched, taken, borrowed = tenures = [lapsing.acquire(name) for name in "abc"]
    assert not untouched.held
    assert lasting.held("") == []
    assert lasting.acquire("b")
    lasting.release([lasting.acquire("c")])
    assert lasting.renew(tenures) == [taken, borrowed]
    assert [tenure.held for tenure in tenures] == [True, False, False]
    lasting.release([taken])
    assert lasting.held("") == ["a", "b"]
