"""Fair shares of the step and of the working area, and how long pages are kept."""

from collections import Counter

import pytest

from partywall.core.partition import Partition
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.lease import Claim, NoRoom, Visit, Wait
from partywall.engine.cache.pool import PagePool
from partywall.engine.generation.scheduler import COMPANY_SECONDS, QUANTUM, Scheduler
from partywall.engine.generation.working_area import TURN, Sequence
from tests.support.embedded import scope_of


def make_pool(tokens, window, eviction="reserved"):
    partition = Partition.plan(pool_tokens=tokens, window=window, pinned=0, page_size=16)
    pool = PagePool(partition, 16, eviction, zero=lambda page: None)
    pool.allowances.set_tenants([TenantPolicy("a"), TenantPolicy("b")], 0)
    return pool


def make_scheduler(tokens=2**16, window=4096, budget=128):
    return Scheduler(make_pool(tokens, window), budget, pytest.fail)


def claim(tenant, length, token=1, max_tokens=0, **more):
    return Claim(scope_of(tenant), [token] * length, max_tokens, **more)


def add(scheduler, *arguments, now=0, **more):
    sequence = Sequence(claim(*arguments, **more))
    scheduler.area.add(sequence, now)
    return sequence


def step(scheduler, now=0):
    served = Counter()
    for work in scheduler.plan(now):
        sequence = work.sequence
        scheduler.record(work)
        served[sequence.claim.tenant.name] += work.count
        if not sequence.pending and sequence.claim.max_tokens:
            sequence.ids.append(100 + sequence.claim.choice)
        if len(sequence.ids) == sequence.claim.most_tokens and sequence.pending == bool(
            sequence.claim.max_tokens
        ):
            scheduler.area.start_sibling(sequence)
            scheduler.area.remove(sequence, now)
    return served


def steps(scheduler, count):
    return sum((step(scheduler) for _ in range(count)), Counter())


def test_tokens_go_by_weight_not_by_number_of_requests():
    scheduler = make_scheduler()
    for token in range(24):
        add(scheduler, "a", 500, token)
    add(scheduler, TenantPolicy("b", weight=3), 4000)
    steps(scheduler, 10)
    assert steps(scheduler, 20) == {"a": 320, "b": 960}


def test_a_flood_of_prompts_does_not_lengthen_the_steps_of_anothers_stream():
    scheduler = make_scheduler()
    add(scheduler, "a", 4000)
    assert step(scheduler) == {"a": 128}
    add(scheduler, "b", 1)
    assert step(scheduler) == {"a": QUANTUM, "b": 1}


def test_a_tenant_that_was_idle_has_a_head_start_and_steps_stay_short_for_its_return():
    scheduler = make_scheduler()
    add(scheduler, "a", 4000)
    step(scheduler)
    add(scheduler, "b", 128)
    served = steps(scheduler, 3)
    assert (served["b"], served["a"] < 40) == (128, True)
    assert [step(scheduler, now)["a"] for now in (COMPANY_SECONDS - 1, COMPANY_SECONDS)] == [64, 128]


def test_a_tenants_streams_take_turns():
    scheduler = make_scheduler()
    streams = [add(scheduler, "a", 1, token, 100) for token in range(3 * QUANTUM)]
    add(scheduler, "b", 1, max_tokens=100)
    steps(scheduler, 9)
    assert {len(stream.ids) for stream in streams} == {4}


def test_being_idle_earns_no_credit():
    scheduler = make_scheduler(budget=2 * QUANTUM)
    for name in "abcdef":
        add(scheduler, name, 1000)
    steps(scheduler, 120)
    add(scheduler, "late", 1000)
    assert steps(scheduler, 70) == dict.fromkeys([*"abcdef", "late"], 10 * QUANTUM)


def test_a_stream_of_newcomers_does_not_keep_a_running_tenant_out_of_the_steps():
    scheduler = make_scheduler(budget=2 * QUANTUM)
    add(scheduler, "a", 1000)
    add(scheduler, "first", QUANTUM)
    served = Counter()
    for number in range(60):
        while len(scheduler.area.queues) < 4:
            add(scheduler, f"new {number} {len(scheduler.area.queues)}", QUANTUM)
        served += step(scheduler)
    assert served["a"] >= 60 // 6 * QUANTUM


def test_a_tenant_sits_out_as_long_as_it_held_others_up():
    scheduler = make_scheduler()
    costly = add(scheduler, "a", 1, max_tokens=100)
    step(scheduler)
    scheduler.charge(costly, steps=5)
    assert steps(scheduler, 2) == {"a": 2}  # alone, it kept nobody waiting
    add(scheduler, "b", 1, max_tokens=100)
    scheduler.charge(costly, steps=2.5)
    assert steps(scheduler, 4) == {"a": 2, "b": 4}


def test_a_tenant_leaves_one_context_to_the_others():
    pool = make_pool(6 * 64, 64)
    leases = [pool.lease(claim(name, 64, token), 64) for token, name in enumerate("aaabc")]
    refusals = [lease if isinstance(lease, Wait | NoRoom) else None for lease in leases]
    assert refusals == [None, None, Wait.FOR_OWN_REQUESTS, None, NoRoom(4)]


def test_small_requests_cannot_overtake_a_large_one_for_ever():
    scheduler = make_scheduler(64, 64, budget=16)
    add(scheduler, "a", 16)
    large = add(scheduler, "b", 64)
    for token in range(2, 12):
        add(scheduler, "a", 16, token)
        step(scheduler)
    assert large.computed


def test_the_choices_of_one_request_do_not_go_ahead_of_another_tenant():
    scheduler, visit = make_scheduler(1024 - 32, 256), Visit()
    for choice in range(128):
        add(scheduler, "a", 100, max_tokens=156, visit=visit, choice=choice)
    steps(scheduler, 200)
    other = add(scheduler, "b", 230, 2, 20)
    steps(scheduler, TURN + 1)
    assert other.computed


def test_a_third_tenant_is_served_while_two_fill_the_working_area():
    scheduler = make_scheduler(4 * 1024, 1024)
    hogs = [add(scheduler, name, 1, max_tokens=1023) for name in "ab"]
    steps(scheduler, 100)
    add(scheduler, "c", 128)
    assert (steps(scheduler, 16)["c"], scheduler.area.pauses) == (128, 0)  # in what they have yet to use
    steps(scheduler, 880)
    add(scheduler, "c", 128, 2)
    assert (steps(scheduler, 16)["c"], scheduler.area.pauses) == (128, 1)
    steps(scheduler, 200)
    assert [len(hog.ids) for hog in hogs] == [1024, 1024]


def test_short_requests_do_not_wait_for_two_long_prompts_nor_keep_them_from_ending():
    scheduler = make_scheduler(4 * 1024, 1024)
    for name in "ab":
        add(scheduler, name, 1024)
    steps(scheduler, 4)
    add(scheduler, "c", 128)
    assert steps(scheduler, 4)["c"] == 128
    for token in range(2, 200):
        if "c" not in scheduler.area.queues:
            add(scheduler, "c", 128, token, max_tokens=2)
        step(scheduler)
    assert (scheduler.area.queues.keys() <= {"c"}, scheduler.area.pauses) == (True, 0)


def test_a_borrower_that_is_held_back_gives_way_to_its_lender():
    scheduler = make_scheduler(1024, 1024, budget=2 * QUANTUM)
    lender = add(scheduler, "a", 1024)
    step(scheduler)
    add(scheduler, "b", 1, max_tokens=200)
    add(scheduler, "c", 1024)
    steps(scheduler, 400)
    assert not lender.pending


def test_a_borrower_does_not_sit_out_steps_that_its_lender_cannot_use():
    scheduler = make_scheduler(1024, 1024)
    lender = add(scheduler, "a", 1024)
    steps(scheduler, 6)
    borrower = add(scheduler, "b", 1, max_tokens=60)
    while step(scheduler)["a"]:
        pass
    scheduler.charge(borrower, steps=5)
    assert (steps(scheduler, 5), lender.pending > 0) == ({"b": 5}, True)


def test_two_long_sequences_that_do_not_fit_together_do_not_keep_undoing_each_other():
    scheduler = make_scheduler(1024, 1024)
    for name in "ab":
        add(scheduler, name, 1, max_tokens=1023)
    computed = steps(scheduler, 2500)
    assert not scheduler.area.queues
    assert computed.total() < 2 * 2048


def test_nobody_is_paused_for_a_newcomer_that_would_still_not_fit():
    scheduler = make_scheduler(1024, 1024)
    bystander = add(scheduler, "a", 1, max_tokens=200)
    steps(scheduler, TURN + 1)
    add(scheduler, "b", 600)
    add(scheduler, "c", 600)
    steps(scheduler, 300)
    assert (len(bystander.ids), scheduler.area.pauses) == (201, 0)


def test_while_a_newcomer_waits_only_sequences_in_their_turn_run():
    scheduler = make_scheduler(1024, 1024)
    add(scheduler, "a", 1, max_tokens=200)
    steps(scheduler, TURN + 1)
    add(scheduler, "b", 600, max_tokens=300)
    newcomer = add(scheduler, "c", 600)
    served = Counter()
    while not newcomer.lease:
        served += step(scheduler)
    assert (served["a"] <= 1, served["b"]) == (True, 600 + TURN - 1)


@pytest.mark.parametrize("length", [1, 600], ids=["held back", "paused"])
def test_a_sequence_finishes_though_newcomers_are_always_waiting_for_room(length):
    scheduler = make_scheduler(1024, 1024)
    sequence = add(scheduler, "a", length, max_tokens=3 * TURN)
    for _ in range(2500):
        for name in {"b", "c", "d"} - scheduler.area.queues.keys():
            add(scheduler, TenantPolicy(name, cache_tokens=0), 600)
        step(scheduler)
    assert (len(sequence.ids), scheduler.area.pauses > 0) == (length + 3 * TURN, length > 1)


@pytest.mark.parametrize(("wait", "cached"), [(599, 32), (600, 0)])
def test_pages_are_kept_for_the_ttl(wait, cached):
    scheduler = make_scheduler(1024, 64)
    add(scheduler, "a", 40)
    step(scheduler)
    repeat = add(scheduler, "a", 40, now=wait)
    step(scheduler, wait)
    assert repeat.claim.cached_tokens == cached


def test_a_lease_is_dead_after_its_release():
    pool = make_pool(1024, 64)
    lease = pool.lease(claim("a", 40), 40)
    pool.release(lease)
    with pytest.raises(RuntimeError, match="after its release"):
        pool.extend(lease, 1)


def test_a_tenants_own_streams_do_not_starve_its_new_prompt():
    scheduler = make_scheduler()
    for token in range(3 * QUANTUM):
        add(scheduler, "a", 1, token)
    prompt = add(scheduler, "a", 40)
    add(scheduler, "b", 1)
    step(scheduler)
    assert prompt.computed == QUANTUM // 2


@pytest.mark.parametrize("change", [{"cache_ttl": 5}, {"cache_tokens": 0}])
def test_a_setting_that_forgets_sooner_applies_to_what_is_kept_already(change):
    pool = make_pool(1024, 64, eviction="pooled")
    scheduler = Scheduler(pool, 128, pytest.fail)
    add(scheduler, "a", 40)
    step(scheduler)
    assert pool.retention.counts() == {"a": 2}
    pool.allowances.set_tenants([TenantPolicy("a", **change)], 0)
    assert not pool.retention.counts()
