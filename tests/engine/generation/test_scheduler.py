"""Fair shares of the step and of the working area, and how long pages are kept."""

from collections import Counter

import pytest

from partywall.core.partition import Partition
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.pool import Claim, PagePool, Wait
from partywall.engine.generation.scheduler import QUANTUM, Scheduler, Sequence
from tests.support.embedded import scope_of


def make_pool(tokens, window, eviction="reserved"):
    partition = Partition.plan(pool_tokens=tokens, window=window, pinned=0, page_size=16)
    pool = PagePool(partition, 16, eviction, zero=lambda page: None)
    pool.set_tenants([TenantPolicy("a"), TenantPolicy("b")])
    return pool


def sequence(tenant, length, token=1, max_tokens=0):
    return Sequence(Claim(scope_of(tenant), [token] * length, max_tokens), [token] * length)


def step(scheduler):
    served = Counter()
    for work in scheduler.plan(0):
        scheduler.record(work)
        served[work.sequence.claim.tenant.name] += work.count
        if not work.sequence.pending:
            scheduler.remove(work.sequence, 0)
    return served


def test_tokens_go_by_weight_not_by_number_of_requests():
    scheduler = Scheduler(make_pool(2**16, 4096), 128, pytest.fail)
    for token in range(24):
        scheduler.add(sequence("a", 500, token))
    scheduler.add(sequence(TenantPolicy("b", weight=3), 4000))
    assert sum((step(scheduler) for _ in range(20)), Counter()) == {"a": 640, "b": 1920}


def test_a_flood_of_prompts_does_not_lengthen_the_steps_of_anothers_stream():
    scheduler = Scheduler(make_pool(2**16, 4096), 128, pytest.fail)
    scheduler.add(sequence("a", 4000))
    assert step(scheduler) == {"a": 128}
    scheduler.add(sequence("b", 1))
    assert step(scheduler) == {"a": QUANTUM, "b": 1}


def test_a_tenant_leaves_one_context_to_the_others():
    pool = make_pool(6 * 64, 64)
    leases = [pool.lease(sequence(name, 64, token).claim, 0) for token, name in enumerate("aaabc")]
    assert [lease if isinstance(lease, Wait) else None for lease in leases] == [
        *(None, None, Wait.FOR_OWN_REQUESTS, None, Wait.FOR_ROOM)
    ]


def test_small_requests_cannot_overtake_a_large_one_for_ever():
    scheduler = Scheduler(make_pool(64, 64), 8, pytest.fail)
    scheduler.add(sequence("a", 16))
    large = sequence("b", 64)
    scheduler.add(large)
    for token in range(2, 12):
        scheduler.add(sequence("a", 16, token))
        step(scheduler)
    assert large.computed


@pytest.mark.parametrize(("wait", "cached"), [(599, 32), (600, 0)])
def test_pages_are_kept_for_the_ttl(wait, cached):
    pool = make_pool(1024, 64)
    scheduler = Scheduler(pool, 128, pytest.fail)
    scheduler.add(sequence("a", 40))
    step(scheduler)
    assert pool.lease(sequence("a", 40).claim, wait).cached_tokens == cached


def test_a_lease_is_dead_after_its_release():
    pool = make_pool(1024, 64)
    lease = pool.lease(sequence("a", 40).claim, 0)
    pool.release(lease, 0)
    with pytest.raises(RuntimeError, match="after its release"):
        pool.extend(lease, 1)


def test_a_tenants_own_streams_do_not_starve_its_new_prompt():
    scheduler = Scheduler(make_pool(2**16, 4096), 128, pytest.fail)
    for token in range(3 * QUANTUM):
        scheduler.add(sequence("a", 1, token))
    prompt = sequence("a", 40)
    scheduler.add(prompt)
    scheduler.add(sequence("b", 1))
    step(scheduler)
    assert prompt.computed == QUANTUM // 2


@pytest.mark.parametrize("change", [{"cache_ttl": 5}, {"cache_tokens": 0}])
def test_a_setting_that_forgets_sooner_applies_to_what_is_kept_already(change):
    pool = make_pool(1024, 64, eviction="pooled")
    scheduler = Scheduler(pool, 128, pytest.fail)
    scheduler.add(sequence("a", 40))
    step(scheduler)
    assert pool.retention.counts() == {"a": 2}
    pool.set_tenants([TenantPolicy("a", **change)])
    assert not pool.retention.counts()
