"""The plug-in's promises. Each takes `start(settings, pages)`, which makes an engine. No pytest here."""

import random
from hashlib import sha256

from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Salter
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.vllm_plugin.settings import Settings
from tests.vllm_plugin.engine import OUTPUT_TOKEN, PAGE, WINDOW, Job

# A layout of vLLM's cache: the kinds of its groups, and the tokens that a key covers.
FULL_LAYOUTS = {"full": (["full"], PAGE), "mla": (["mla"], PAGE), "all-sliding": (["window"], PAGE)}
REDUCED_LAYOUTS = {
    "hybrid": (["state", "state", "full"], PAGE),
    "hybrid-with-fine-keys": (["state", "full"], PAGE // 4),
    "sliding-groups": (["window", "full"], PAGE),
}

SCENARIOS = []
REDUCED_SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def reduced(function):
    """It holds in the reduced mode, where `pages` counts the blocks of all groups."""
    REDUCED_SCENARIOS.append(function)
    return function


def text(seed, pages, extra=0, page=PAGE):
    return random.Random(seed).choices(range(10, 1000), k=pages * page + extra)


COMMON = text("common", 4, 5)
ACME_ONLY = COMMON + text("acme", 2)
PREFIXES = (SharedPrefix(tuple(COMMON)), SharedPrefix(tuple(ACME_ONLY), frozenset({"acme"})))
SETTINGS = Settings(PREFIXES)
POOL = 6 + 48 + 48  # pinned, working and retained pages
TENANTS = [TenantPolicy("acme"), TenantPolicy("globex"), TenantPolicy("initech")]


def salt(name, tenants=TENANTS, prefixes=PREFIXES, keeps=True, **narrowing):
    (tenant,) = [tenant for tenant in tenants if tenant.name == name]
    secret = sha256(name.encode()).digest()
    scope = derive_scope(tenant, secret, epoch=0, model="m", narrowing=Narrowing(**narrowing))
    return Salter(tenants, prefixes).salt(scope, keeps=keeps)


def flood(engine, name, count=40, tenants=TENANTS):
    salts = [salt(name, tenants, cache_salt=str(n)) for n in range(count)]
    engine.finish(*[engine.submit(Job(each, text(each, 14), 8)) for each in salts])


@reduced
@scenario
def the_first_request_of_all_hits_the_shared_prefix(start):
    assert start(SETTINGS, POOL).run(salt("globex"), COMMON + text(1, 2)) == 4 * PAGE


@reduced
@scenario
def a_partial_match_shares_its_whole_pages(start):
    assert start(SETTINGS, POOL).run(salt("globex"), COMMON[: 2 * PAGE + 3] + text(1, 2)) == 2 * PAGE


@reduced
@scenario
def only_its_audience_reads_a_prefix(start):
    engine, prompt = start(SETTINGS, POOL), ACME_ONLY + text(1, 1)
    assert [engine.run(each, prompt) for each in (salt("acme"), salt("globex"), None)] == [96, 64, 64]


@reduced
@scenario
def a_private_tail_hits_only_in_its_own_scope(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 3, -4)
    engine.run(salt("acme"), prompt)
    assert engine.run(salt("globex"), prompt) == 4 * PAGE
    assert engine.run(salt("acme", cache_salt="other"), prompt) == 4 * PAGE
    assert engine.run(salt("acme"), prompt) == 7 * PAGE


@reduced
@scenario
def a_tail_does_not_cross_while_its_request_runs(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 3)
    jobs = []
    for each in (salt("acme"), salt("globex"), None, None):
        jobs.append(engine.submit(Job(each, prompt, 60)))
        engine.run(None, [1])
    assert [(job.cached, job.done) for job in jobs] == [(4 * PAGE, False)] * 4


@scenario
def the_next_turn_of_a_chat_reuses_the_last_answer(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 1)
    engine.run(salt("globex"), prompt, 2 * PAGE)
    assert engine.run(salt("globex"), prompt + [OUTPUT_TOKEN] * 2 * PAGE + text(2, 1)) == 7 * PAGE


@scenario
def missing_foreign_and_single_use_salts_keep_nothing(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 3)
    no_user = salt("acme", [TenantPolicy("acme", isolate_users=True)])
    for each in (None, "ab" * 32, salt("acme")[:-1], no_user):
        assert [engine.run(each, prompt), engine.run(each, prompt)] == [4 * PAGE] * 2
    assert engine.free_pages == POOL - 6


@scenario
def a_flood_evicts_nothing_of_another_tenant(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 8)
    engine.run(salt("acme"), prompt)
    flood(engine, "globex")
    assert engine.run(salt("acme"), prompt) == 12 * PAGE


@scenario
def pooled_eviction_gives_that_up_but_keeps_the_prefix(start):
    engine, prompt = start(Settings(PREFIXES, "pooled"), POOL), COMMON + text(1, 8)
    engine.run(salt("acme"), prompt)
    assert engine.run(salt("acme"), prompt) == 12 * PAGE
    flood(engine, "globex")
    assert engine.run(salt("acme"), prompt) == 4 * PAGE


@scenario
def pages_beyond_the_allowance_miss_even_in_an_idle_pool(start):
    tenants = [TenantPolicy("acme", cache_tokens=3 * PAGE)]
    engine, prompt = start(SETTINGS, POOL), text(1, 8, 1)
    engine.run(salt("acme", tenants), prompt)
    assert engine.run(salt("acme", tenants), prompt) == 3 * PAGE


@scenario
def pages_expire_with_their_ttl(start):
    tenants = [TenantPolicy("acme", cache_ttl=10)]
    engine, prompt = start(SETTINGS, POOL), text(1, 3, 1)
    hits = []
    for now in (0, 9, 18, 29):
        engine.now = now
        hits.append(engine.run(salt("acme", tenants), prompt))
    assert hits == [0, 3 * PAGE, 3 * PAGE, 0]


@scenario
def a_new_ttl_holds_for_a_request_that_was_running_and_for_older_pages(start):
    before, after = [TenantPolicy("acme")], [TenantPolicy("acme", cache_ttl=1)]
    engine, prompts = start(SETTINGS, POOL), [text(1, 3, 1), text(2, 3, 1)]
    engine.run(salt("acme", before), prompts[0])
    running = engine.submit(Job(salt("acme", before), prompts[1], 20))
    engine.wait_for(running)
    engine.finish(running)
    engine.now = 8
    assert [engine.run(salt("acme", after), prompt) for prompt in prompts] == [0, 0]


@scenario
def a_longer_ttl_revives_no_page(start):
    engine, prompt = start(SETTINGS, POOL), text(1, 3, 1)
    engine.run(salt("acme", [TenantPolicy("acme", cache_ttl=1)]), prompt)
    engine.now = 8
    assert engine.run(salt("acme", [TenantPolicy("acme")]), prompt) == 0


@scenario
def a_repeat_that_arrives_within_its_ttl_hits_however_long_it_waits(start):
    tenants = [TenantPolicy("acme", cache_ttl=10), *TENANTS[1:]]
    engine, prompt = start(Settings(working_share=0.25), 64), text(1, 3, 1)
    flood(engine, "initech", 2, tenants)
    flood(engine, "globex", 2, tenants)
    engine.run(salt("acme", tenants), text(0, 15, 1))
    engine.run(salt("acme", tenants), prompt)
    engine.wait_for(engine.submit(Job(salt("globex", tenants), text(2, 14), 2 * PAGE)))
    repeat = engine.submit(Job(salt("acme", tenants), prompt))
    engine.now = 20  # and the pool is full when globex's request ends, so expired pages are cleared
    engine.finish(repeat)
    assert repeat.cached == 3 * PAGE


@scenario
def only_the_first_choice_leaves_pages_so_their_order_changes_no_hit(start):
    tenants = [TenantPolicy("acme", cache_tokens=6 * PAGE)]
    engine, prompt = start(SETTINGS, POOL), text(1, 3, 1)
    first = engine.submit(Job(salt("acme", tenants), prompt, 2 * PAGE))
    engine.wait_for(first)
    siblings = [engine.submit(Job(salt("acme", tenants, keeps=False), prompt + [n] * 70)) for n in range(7)]
    siblings.append(engine.submit(Job(salt("acme", tenants, keeps=False), [*prompt, 9], 5 * PAGE)))
    engine.finish(first, *siblings)
    assert min(sibling.cached for sibling in siblings) == 3 * PAGE
    assert engine.run(salt("acme", tenants), prompt + [OUTPUT_TOKEN] * 2 * PAGE) == 5 * PAGE


@scenario
def a_new_tenant_shrinks_the_share_of_an_idle_one_and_takes_nothing_else(start):
    engine, prompt = start(SETTINGS, POOL), text(1, 8, 1)
    engine.run(salt("acme", TENANTS[:2]), prompt)
    flood(engine, "globex", tenants=TENANTS[:2])
    flood(engine, "initech")
    assert engine.ledger.sizes()["retained"] == (8 + 16 + 16) * PAGE
    assert engine.run(salt("acme"), prompt) == 8 * PAGE


@reduced
@scenario
def requests_that_recompute_shared_text_leave_the_pinned_pages_alone(start):
    engine = start(SETTINGS, POOL)
    assert engine.run(salt("globex"), COMMON[: 4 * PAGE]) == 3 * PAGE
    assert engine.run(salt("globex"), COMMON + text(1, 1), reads_cache=False) == 0
    assert engine.run(salt("initech"), COMMON) == 4 * PAGE
    assert engine.ledger.sizes()["pinned"] == 6 * PAGE


@scenario
def a_tenant_leaves_room_for_the_others(start):
    engine = start(SETTINGS, POOL)
    long = [engine.submit(Job(salt("globex"), text(n, 8), 8 * PAGE)) for n in range(5)]
    engine.run(salt("acme"), text("acme", 15), PAGE)
    assert [job.cached is not None for job in long] == [True, True, False, False, False]
    assert not any(job.done for job in long)


@scenario
def small_requests_do_not_starve_a_large_one(start):
    engine = start(Settings(), 20)  # a working area of one context
    engine.submit(Job(salt("globex"), text(0, 1), 5))
    large = engine.submit(Job(salt("acme"), text(1, 15), PAGE))
    for n in range(60):
        engine.submit(Job(salt("globex"), text(n, 1), 5))
        engine.step()
    assert large.done


@scenario
def small_requests_do_not_starve_a_large_one_of_their_own_tenant(start):
    engine, large = start(SETTINGS, POOL), Job(salt("acme"), text("large", 15), PAGE)
    for n in range(80):
        engine.submit(large if n == 20 else Job(salt("acme"), text(n, 1), 12))
        engine.step()
    assert large.done


@scenario
def the_pages_of_a_tenant_that_is_gone_make_room_once_they_expire(start):
    before = [*TENANTS[:2], TenantPolicy("gone", cache_ttl=10)]
    engine, prompt = start(SETTINGS, POOL), text(1, 8, 1)
    engine.run(salt("acme", before), prompt)
    flood(engine, "globex", 3, before)
    flood(engine, "gone", 3, before)
    engine.now = 20
    flood(engine, "initech", 3)
    assert engine.run(salt("acme"), prompt) == 8 * PAGE


@scenario
def a_dropped_prefix_takes_room_until_its_last_reader_ends(start):
    engine = start(Settings(PREFIXES, working_share=1), 6 + 16)
    reader = engine.submit(Job(salt("acme"), ACME_ONLY + text(1, 4), 2 * PAGE))
    engine.wait_for(reader)
    engine.declare([SharedPrefix(tuple(text("other", 6)))])
    engine.run(salt("globex"), text(2, 8), 3)
    assert reader.done
    assert engine.free_pages == 16


@scenario
def a_change_of_prefixes_evicts_nothing_and_lets_readers_finish(start):
    engine, prompt, other = start(Settings(pinned_tokens=6 * PAGE), POOL), text(1, 15, 1), text("other", 6)
    for tenant in TENANTS:
        flood(engine, tenant.name, 2)
        engine.run(salt(tenant.name), prompt)
    engine.declare(PREFIXES)
    readers = [engine.submit(Job(salt("acme"), ACME_ONLY, 40)) for _ in range(9)]
    engine.wait_for(readers[-1])
    engine.declare([SharedPrefix(tuple(other))])
    assert engine.run(None, [*other, 1]) == 6 * PAGE
    assert not any(reader.done for reader in readers)
    engine.finish(*readers)
    assert ({reader.cached for reader in readers}, engine.pauses) == ({6 * PAGE}, 0)
    assert [engine.run(salt(tenant.name), prompt) for tenant in TENANTS] == [15 * PAGE] * 3


@scenario
def a_request_that_waits_gets_its_barrier_from_the_new_prefixes(start):
    engine = start(Settings(PREFIXES, working_share=1), 6 + 16)
    engine.wait_for(engine.submit(Job(salt("globex"), text(1, 14), 2 * PAGE)))
    waiting = engine.submit(Job(salt("acme"), ACME_ONLY))
    engine.declare([PREFIXES[0], SharedPrefix(tuple(ACME_ONLY), frozenset({"globex"}))])
    engine.finish(engine.submit(Job(None, [1])), waiting)
    assert waiting.cached == 4 * PAGE


@reduced
@scenario
def new_prefixes_are_warm_for_the_next_request(start):
    engine, tomorrow = start(SETTINGS, POOL), COMMON[:PAGE] + text("tomorrow", 4)
    running = engine.submit(Job(salt("acme"), ACME_ONLY + text(1, 1), 40))
    engine.run(salt("globex"), text("undated", 2, 1))
    engine.declare([SharedPrefix(tuple(tomorrow))])
    assert engine.run(salt("globex"), [*tomorrow, 1]) == 5 * PAGE
    assert engine.run(salt("initech"), COMMON) == PAGE
    assert engine.run(salt("globex"), text("undated", 2, 1)) == 2 * PAGE
    engine.finish(running)
    assert engine.ledger.sizes()["pinned"] == 5 * PAGE


def random_job(chance, name):
    prompt = chance.choice([[], COMMON, ACME_ONLY]) + text(chance.randrange(4), chance.randrange(1, 9), 1)
    most = WINDOW - len(prompt)
    each = name and salt(name, cache_salt=chance.choice("ab"))
    return Job(each, prompt, chance.choice([1, 3, min(20, most), most]), chance.random() > 0.1)


def disturb(engine, chance, jobs, names):
    for _ in range(chance.randrange(4)):
        jobs.append(engine.submit(random_job(chance, chance.choice(names))))
    if jobs and chance.random() < 0.5:
        engine.abort(chance.choice(jobs[-8:]))
    for _ in range(chance.randrange(4)):
        engine.step()


@scenario
def a_tenant_gets_the_same_hits_whatever_others_do(start):
    def hits(seed, others):
        engine, own, noise, jobs = start(SETTINGS, POOL), random.Random(seed), random.Random(-seed), []
        for repeated in own.choices(range(4), k=25):
            if others:
                disturb(engine, noise, jobs, others)
            job = engine.submit(random_job(random.Random(f"{seed} {repeated}"), "acme"))
            engine.finish(job)
            yield job.cached

    for seed in range(1, 5):
        alone = list(hits(seed, []))
        assert max(alone) > 6 * PAGE  # some are private
        assert list(hits(seed, ["globex", "initech", None])) == alone


@scenario
def no_mix_of_traffic_and_new_prefixes_overfills_the_pool_or_loses_a_page(start):
    choices = [PREFIXES, (), [SharedPrefix(tuple(text("other", 12)))]]
    for seed in range(6):
        chance, pool, jobs = random.Random(seed), (30, 50, POOL)[seed % 3], []
        engine = start(Settings(PREFIXES, pinned_tokens=12 * PAGE), pool)
        for _ in range(40):
            disturb(engine, chance, jobs, ["acme", "globex", "initech", None])
            if chance.random() < 0.2:
                engine.declare(chance.choice(choices))
        engine.finish(*jobs)
        engine.run(None, [1])
        sizes = engine.ledger.sizes()
        assert sizes["in_use"] == 0
        assert engine.free_pages * PAGE + sizes["pinned"] + sizes["retained"] == pool * PAGE


@reduced
def a_flood_evicts_private_blocks_but_no_prefix(start):
    engine, prompt = start(SETTINGS, POOL), ACME_ONLY + text(1, 3)
    engine.run(salt("acme"), prompt)
    flood(engine, "globex")
    assert engine.run(salt("acme"), prompt) == 6 * PAGE
    assert [engine.run(None, ACME_ONLY[: n * PAGE + 1]) for n in range(1, 7)] == [16, 32, 48, 64, 64, 64]
    assert engine.scheduler.status()["promises"] == ["P6"]


@reduced
def what_others_sent_never_changes_the_hit_of_a_new_scope(start):
    for seed in range(4):
        engine, chance, jobs = start(SETTINGS, 60), random.Random(seed), []
        for number in range(30):
            disturb(engine, chance, jobs, ["acme", "initech", None])
            prompt = chance.choice(jobs).ids if jobs else COMMON
            shared = 4 * PAGE if prompt[: len(COMMON)] == COMMON else 0
            assert engine.run(salt("globex", cache_salt=str(number)), prompt) == shared


@reduced
def preemption_and_new_prefixes_lose_no_block(start):
    choices, preempted = [PREFIXES, (), [SharedPrefix(tuple(text("other", 5)))]], 0
    for seed in range(6):
        engine, chance, jobs = start(SETTINGS, 46), random.Random(seed), []
        for _ in range(40):
            disturb(engine, chance, jobs, ["acme", "globex", "initech", None])
            if chance.random() < 0.2:
                engine.declare(chance.choice(choices))
        engine.finish(*jobs)
        engine.declare([])
        engine.run(None, [1])
        assert engine.free_pages == 46
        preempted += engine.pauses
    assert preempted


@reduced
def a_state_that_vllm_does_not_keep_withdraws_p6_and_is_served_privately(start):
    engine, prompt = start(SETTINGS, POOL), COMMON + text(1, 1, -4)
    first_group = engine.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
    first_group.cache_blocks = lambda *args, **kwargs: None
    assert engine.run(salt("acme"), prompt) == 0
    assert engine.scheduler.status()["promises"] == []
    del first_group.cache_blocks
    assert [engine.run(salt(name), prompt) for name in ("globex", "globex", "initech")] == [0, 5 * PAGE, 0]


@reduced
def a_hit_on_earlier_pages_does_not_pass_for_a_pinned_state(start):
    engine = start(SETTINGS, POOL)
    first_group = engine.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
    cache_blocks = first_group.cache_blocks

    def cache_two_pages(request, *args, **kwargs):
        if request.num_prompt_tokens <= 2 * PAGE + 1:
            cache_blocks(request, *args, **kwargs)

    first_group.cache_blocks = cache_two_pages
    assert engine.run(salt("acme"), COMMON) == 2 * PAGE
    assert engine.scheduler.status()["promises"] == []


@reduced
@scenario
def a_request_that_misses_a_shared_page_computes_it_privately(start):
    engine = start(SETTINGS, POOL)
    engine.run(None, [1])
    engine.unlist_pinned_pages()
    assert [engine.run(salt(name), COMMON[:-4]) for name in ("acme", "globex")] == [0, 0]
