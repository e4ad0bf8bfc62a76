"""What the plug-in has of P7, and that a pause leaves P2 alone."""

import random

from partywall.core.prefixes import SharedPrefix
from partywall.vllm_plugin.settings import Settings
from partywall.vllm_plugin.turns import TURN
from tests.vllm_plugin.engine import OUTPUT_TOKEN, PAGE, SEATS, WINDOW, Job
from tests.vllm_plugin.scenarios import (
    ACME_ONLY,
    COMMON,
    POOL,
    PREFIXES,
    SETTINGS,
    disturb,
    random_job,
    reduced,
    salt,
    scenario,
    text,
)

BOUND = TURN + 6  # steps: a turn, a prompt in two chunks, one step in flight, and the start itself
ONE_WINDOW = Settings(PREFIXES, working_share=0.25), 6 + 16 + 48


def longest(name, prompt=(1,)):
    return Job(salt(name), list(prompt), WINDOW - len(prompt))


@scenario
def two_tenants_that_fill_the_working_area_lock_out_no_third(start):
    engine = start(Settings(working_share=1), 4 * 16)
    long = [engine.submit(longest(name)) for name in ("acme", "globex") for _ in range(4)]
    engine.steps(5)
    third = engine.submit(Job(salt("initech"), text(1, 8), 8))
    assert engine.wait_for(third) <= BOUND
    engine.finish(third)
    assert not any(job.done for job in long)
    engine.finish(*long)
    assert engine.pauses == 1


@reduced
@scenario
def many_choices_of_one_tenant_start_inside_the_fair_order(start):
    engine = start(SETTINGS, 64)
    choices = [engine.submit(Job(salt("acme"), COMMON + text(1, 1), 20)) for _ in range(128)]
    engine.wait_for(choices[0])
    engine.steps(3)
    started = sum(choice.cached is not None for choice in choices)
    engine.wait_for(engine.submit(Job(salt("globex"), text(2, 14, 6), 8)))
    assert sum(choice.cached is not None for choice in choices) <= 2 * started < 128


@reduced
@scenario
def one_tenant_that_holds_every_seat_gives_one_up(start):
    engine = start(Settings(working_share=1), 1000)
    long = [engine.submit(longest("acme")) for _ in range(2 * SEATS)]
    engine.steps(5)
    assert engine.wait_for(engine.submit(Job(salt("globex"), [1]))) <= BOUND
    engine.finish(*long)


@reduced
def a_request_for_which_vllm_has_no_blocks_pauses_others(start):
    engine = start(Settings(), 70)
    long = [engine.submit(longest(name, text(name, 4))) for name in ("acme", "globex") for _ in range(6)]
    engine.steps(5)
    assert engine.wait_for(engine.submit(Job(salt("initech"), text(1, 15)))) <= BOUND + 12
    engine.finish(*long)


@scenario
def long_prompts_of_one_tenant_delay_another_by_one_prompt(start):
    engine = start(Settings(working_share=1), 1000)
    prompts = [engine.submit(Job(salt("acme"), text(n, 15), 8)) for n in range(20)]
    engine.wait_for(prompts[0])
    started = sum(job.cached is not None for job in prompts)
    assert engine.wait_for(engine.submit(Job(salt("globex"), text("short", 1)))) <= 2
    assert sum(job.cached is not None for job in prompts) <= started + 1


@scenario
def room_that_comes_free_goes_to_the_tenant_that_holds_least(start):
    engine = start(Settings(working_share=1), 31)
    early = [engine.submit(Job(salt("acme"), text(n, 1), 10 + n % 7)) for n in range(90)]
    engine.steps(3)
    late = [engine.submit(Job(salt("globex"), text(n, 1), 16)) for n in range(7)]
    engine.finish(*late)
    assert early[45].cached is None


@scenario
def a_paused_sequence_finishes_though_others_never_stop_coming(start):
    engine, rivals = start(*ONE_WINDOW), {}
    job = engine.submit(longest("acme"))
    for step in range(6000):
        if step % (TURN + 10) == 0:  # each hangs up and asks again, so that it is always a newcomer
            name = ("globex", "initech")[step // (TURN + 10) % 2]
            if name in rivals:
                engine.abort(rivals[name])
            rivals[name] = engine.submit(longest(name, [step + 1]))
        engine.step()
        if job.done:
            break
    assert job.done
    assert engine.pauses > 3


@scenario
def long_sequences_do_not_pause_each_other_at_every_turn(start):
    engine = start(*ONE_WINDOW)
    engine.finish(*[engine.submit(longest(name, text(name, 4))) for name in ("acme", "globex")])
    assert engine.pauses == 2


@scenario
def a_new_prefix_does_not_wait_for_long_sequences(start):
    engine, other = start(*ONE_WINDOW), text("other", 6)
    long = engine.submit(longest("acme", ACME_ONLY))
    filler = engine.submit(Job(salt("globex"), [1], 6 * PAGE - 1))
    engine.wait_for(filler)
    engine.declare([SharedPrefix(tuple(other))])
    newcomer = engine.submit(Job(salt("initech"), [*other, 1]))
    engine.finish(newcomer)
    assert (newcomer.cached, long.done) == (6 * PAGE, False)
    engine.finish(long, filler)


def after_a_long_reply(start, *, paused, hangs_up=False, declares=None):
    """What acme can see of its cache."""
    engine, older, prompt = start(*ONE_WINDOW), text("older", 12, 1), COMMON + text(1, 2)
    engine.run(salt("acme"), older)
    job = engine.submit(longest("acme", prompt))
    engine.wait_for(job)
    engine.steps(5 * PAGE)  # which end in the middle of a page
    if paused:
        engine.wait_for(engine.submit(longest("globex")))
    if declares is not None:
        engine.declare(declares)
        engine.submit(Job(None, [1]))
    engine.abort(job) if hangs_up else engine.finish(job)
    assert bool(engine.pauses) == paused
    repeats = [engine.submit(Job(salt("acme"), [*prompt, *[OUTPUT_TOKEN] * 6 * PAGE]))]
    engine.finish(*repeats)
    return job.cached, repeats[0].cached, engine.run(salt("acme"), older)


@scenario
def a_pause_changes_no_hit(start):
    seen = after_a_long_reply(start, paused=False)
    assert seen == (4 * PAGE, 12 * PAGE, 5 * PAGE)
    assert after_a_long_reply(start, paused=True) == seen


@scenario
def nor_does_a_pause_in_which_the_client_hangs_up(start):
    seen = after_a_long_reply(start, paused=False, hangs_up=True)
    assert seen[1] == 11 * PAGE
    assert after_a_long_reply(start, paused=True, hangs_up=True) == seen


@scenario
def nor_does_a_pause_in_which_the_prefixes_change(start):
    for prefixes in ([], [SharedPrefix(tuple(COMMON + text(1, 2)))]):
        seen = after_a_long_reply(start, paused=False, declares=prefixes)
        assert after_a_long_reply(start, paused=True, declares=prefixes) == seen


@scenario
def a_pause_leaves_no_page_to_hit(start):
    engine, prompt = start(*ONE_WINDOW), text(1, 3, 1)
    job = engine.submit(Job(salt("acme", keeps=False), prompt, WINDOW - len(prompt)))
    engine.wait_for(job)
    engine.wait_for(engine.submit(Job(salt("globex"), [1], 5)))
    engine.abort(job)
    assert (engine.pauses, engine.run(salt("acme"), prompt)) == (1, 0)


@scenario
def a_sequence_whose_prefix_is_gone_resumes_only_with_room_to_compute_that_too(start):
    engine = start(*ONE_WINDOW)
    job = engine.submit(longest("acme", ACME_ONLY))
    engine.wait_for(job)
    engine.declare([])
    others = [engine.submit(Job(salt("globex"), [1], pages * PAGE - 1)) for pages in (7, 6)]
    others.append(engine.submit(Job(salt("initech"), [1], 6 * PAGE - 1)))
    while not all(each.done for each in (job, *others)):
        engine.step()
        assert engine.ledger.room.free >= 0
    assert engine.pauses


@scenario
def a_tenant_gets_the_same_hits_however_often_it_is_paused(start):
    def hits(seed, rivals):
        engine, found = start(*ONE_WINDOW), []
        for repeated in random.Random(seed).choices(range(4), k=8):
            job = engine.submit(random_job(random.Random(f"{seed} {repeated}"), "acme"))
            job_rivals = []
            while not job.done:
                if rivals and all(each.done for each in job_rivals):
                    job_rivals = [engine.submit(Job(salt(name), text(name, 15), 3)) for name in rivals]
                engine.step()
            found.append(job.cached)
        return found, engine.pauses

    pauses = 0
    for seed in range(1, 4):
        found, count = hits(seed, ["globex", "initech"])
        assert hits(seed, []) == (found, 0)
        pauses += count
    assert pauses


@scenario
def pauses_aborts_and_new_prefixes_lose_no_page(start):
    choices, pauses = [PREFIXES, (), [SharedPrefix(tuple(text("other", 6)))]], 0
    for seed in range(4):
        chance, jobs, engine = random.Random(seed), [], start(SETTINGS, 6 + 40 if seed else POOL)
        for _ in range(25):
            disturb(engine, chance, jobs, ["acme", "globex", "initech", None])
            engine.steps(chance.choice([0, TURN]))
            if chance.random() < 0.3:
                engine.declare(chance.choice(choices))
            if jobs and chance.random() < 0.3:
                engine.abort(chance.choice(jobs))
        engine.finish(*jobs)
        engine.run(None, [1])
        engine.steps(20)
        sizes = engine.ledger.sizes()
        assert sizes["in_use"] == 0
        assert engine.free_pages * PAGE + sizes["pinned"] + sizes["retained"] == sizes["pool"]
        pauses += engine.pauses
    assert pauses
