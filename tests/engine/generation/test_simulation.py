"""The promises, from seeds: through pauses, spills, cancellations, failed steps, erasures and a full pool."""

import logging
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from partywall.core.prefixes import SharedPrefix
from tests.support.simulation import NOT_FINITE, POISON, TENANTS, WINDOW, Simulation

GLOBAL = (1, 2, 3, 4) * 2
PREFIX_SETS = [
    [SharedPrefix(GLOBAL), SharedPrefix((*GLOBAL, 5, 5, 5, 5), frozenset({"a"}))],
    [SharedPrefix((*GLOBAL[:4], 6, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7, 7), frozenset({"a", "b"}))],
    [],
]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch, caplog):
    """In proportion to the simulation's window."""
    monkeypatch.setattr("partywall.engine.generation.working_area.TURN", 5)
    monkeypatch.setattr("partywall.engine.cache.pool._PAGES_IN_A_READ", 3)
    caplog.set_level(logging.CRITICAL)


def prompt(pick):
    """From so few that many have pages in common."""
    opening = pick.choice([(), *(prefix.ids for prefixes in PREFIX_SETS for prefix in prefixes)])
    return [*opening, *(token for _ in range(pick.randint(0, 5)) for token in [pick.randint(0, 1)] * 4), 1]


def crowd(simulation, tenants="acde"):
    """Keeps these tenants asking for as much as they may."""

    def ask():
        pick = simulation.random
        if (tenant := pick.choice(tenants)) not in simulation.area.queues:
            simulation.submit(tenant, [prompt(pick)], WINDOW, n=pick.choice([1, 1, 6]))

    return ask


class Mishaps:
    def __init__(self, simulation):
        self.simulation, self.pick = simulation, simulation.random

    def submit(self):
        pick, ids = self.pick, prompt(self.pick)
        if pick.random() < 0.08:
            ids[pick.randrange(len(ids))] = pick.choice([POISON, NOT_FINITE])
        tenant, salt = pick.choice(TENANTS).name, pick.choice([None, None, "salt"])
        self.simulation.submit(tenant, [ids], pick.randint(0, 30), n=pick.randint(1, 3), cache_salt=salt)

    def cancel(self):
        if live := [
            each for each, ended in self.simulation.endings.items() if not ended and each.claim.scope
        ]:
            self.simulation.cancel(self.pick.choice(live))

    def set_prefixes(self):
        self.simulation.set_prefixes(self.pick.choice(PREFIX_SETS))

    def erase(self):
        self.simulation.erase(self.pick.choice(TENANTS).name)

    def fill_or_clear_the_disk(self):
        self.simulation.disk.is_full = self.pick.random() < 0.3

    def lose_a_file(self):
        if files := self.simulation.disk.files:
            del files[self.pick.choice(list(files))]


@pytest.mark.parametrize(("eviction", "working"), [("reserved", 12), ("reserved", 24), ("pooled", 24)])
def test_pages_are_conserved_scopes_hold_nobody_starves_and_every_request_ends_once(eviction, working):
    seen = Counter()
    for seed in range(8):
        simulation = Simulation(seed, eviction, working=working, retained=16, failing_steps=0.05)
        mishaps = Mishaps(simulation)
        actions = {
            simulation.step: 100,
            mishaps.submit: 6,
            mishaps.cancel: 3,
            mishaps.set_prefixes: 0.5,
            mishaps.erase: 0.2,
            mishaps.fill_or_clear_the_disk: 0.5,
            mishaps.lose_a_file: 2,
        }
        mishaps.set_prefixes()
        for action in simulation.random.choices(list(actions), actions.values(), k=1000):
            action()
            simulation.check()
        simulation.run(list(simulation.endings))
        while simulation.lane.busy:  # with what was cancelled during a pause
            simulation.step()
        assert set(simulation.endings.values()) == {1}
        simulation.now += 1000
        simulation.lane.tidy()
        simulation.disk.work(simulation.random, 1000)
        pages = simulation.pool.pages
        assert not pages.in_use
        assert not simulation.disk.files
        assert len(pages.free) + len(pages.pinned) == simulation.pool.partition.total
        seen += simulation.seen + Counter(pause=simulation.area.pauses, restore=simulation.tier.restored)
    # The run proves little unless it met each of these often.
    events = ["failed step", "shared read", "hit", "cancelled running", "cancelled waiting", "full pool"]
    assert all(seen[event] > 5 for event in [*events, "pause", "borrowed", "restore", "a newcomer waited"]), (
        seen
    )


@pytest.mark.parametrize("working", [12, 24])
def test_a_paused_sequence_finishes_though_others_never_stop_coming(working):
    for seed in range(4):
        simulation = Simulation(seed, working=working)
        (long,) = simulation.run(simulation.submit("b", [[1]], WINDOW), crowd(simulation))
        assert (len(long.ids), simulation.area.pauses > 0) == (WINDOW, True)


def replay_b(seed, *, crowded):
    """What b sees of one request after another, and all that is then kept for it."""
    script, simulation = random.Random(seed), Simulation(seed, retained=24, on_disk=50)
    others = crowd(simulation) if crowded else lambda: None
    never_expires = [replace(tenant, cache_ttl=10**6) if tenant.name == "b" else tenant for tenant in TENANTS]
    simulation.pool.allowances.set_tenants(never_expires, 0)
    seen, said = [], [[1]]
    for _ in range(25):
        if script.random() < 0.2:
            simulation.set_prefixes(script.choice(PREFIX_SETS))
        prompts = [
            script.choice([prompt(script), script.choice(said[-6:])]) for _ in range(script.randint(1, 2))
        ]
        sequences = simulation.submit("b", prompts, script.randint(1, 20), n=script.choice([1, 1, 3, 8]))
        simulation.run(sequences, others)
        said += [sequence.ids[:40] for sequence in sequences]
        seen.append(([(each.claim.cached_tokens, each.ids) for each in sequences], simulation.kept("b")))
    return seen, simulation


def test_a_tenants_hits_and_retained_pages_are_the_same_whatever_others_do():
    pauses = restored = 0
    for seed in range(4):
        alone, quiet = replay_b(seed, crowded=False)
        crowded, busy = replay_b(seed, crowded=True)
        assert crowded == alone
        assert not quiet.area.pauses
        pauses, restored = pauses + busy.area.pauses, restored + quiet.tier.restored
    assert min(pauses, restored) > 50


def test_the_order_in_which_choices_end_decides_nothing_that_is_retained():
    def serve(*, crowded):
        simulation = Simulation(0, working=32, retained=16, on_disk=0)
        first, second = simulation.submit("a", [[2] * 5, [3] * 36], 16)
        while len(second.ids) < 40:
            simulation.step()
        for tenant in "bc" * crowded:
            simulation.submit(tenant, [[4] * 40], 8)
        simulation.run([first])
        ended_first = bool(simulation.endings[second])
        simulation.run([second])
        return ended_first, simulation.kept("a")

    (ended_first_alone, alone), (ended_first_in_a_crowd, crowded) = serve(crowded=False), serve(crowded=True)
    assert (ended_first_alone, ended_first_in_a_crowd) == (True, False)
    assert crowded == alone


@pytest.mark.parametrize("tenant", ["c", "d"], ids=["a small allowance", "none"])
def test_the_prompts_of_one_request_are_billed_alike_whatever_others_do(tenant):
    for seed in range(4):
        simulation = Simulation(seed, working=12, on_disk=0)
        sequences = simulation.submit(tenant, [[2] * 32 + [last] for last in (3, 4, 5)], 10)
        simulation.run(sequences, crowd(simulation, "ab") if seed else lambda: None)
        assert [sequence.claim.cached_tokens for sequence in sequences] == [0, 32, 32]


@pytest.mark.parametrize("paused", [False, True])
def test_a_request_that_is_given_up_leaves_its_pages_even_if_it_was_paused(paused):
    simulation = Simulation(0, working=12)
    (first,) = simulation.submit("b", [[2] * 21], WINDOW)
    while len(first.ids) < 30:
        simulation.step()
    if paused:
        simulation.submit("a", [[3] * 40], 4)
        simulation.step()
    assert (first.lease is None) == paused
    said = list(first.ids)
    simulation.cancel(first)
    assert simulation.run(simulation.submit("b", [said], 1))[0].claim.cached_tokens == 28


def test_a_pause_changes_nothing_that_is_retained():
    simulation = Simulation(0, working=12, retained=16, on_disk=0)
    simulation.run(simulation.submit("b", [[2] * 21], 1))
    (long,) = simulation.submit("b", [[2] * 9], WINDOW)
    while len(long.ids) < 30:
        simulation.step()
    before = simulation.kept("b")
    simulation.submit("a", [[3] * 40], 4)
    simulation.step()
    assert (long.lease, simulation.kept("b")) == (None, before)
    simulation.run([long])
    assert long.claim.cached_tokens == 8


@pytest.mark.parametrize("tenant", ["c", "e"], ids=["memory", "disk"])
@pytest.mark.parametrize(("idle", "cached"), [(9, 16), (10, 0)])
def test_a_repeat_hits_if_it_arrives_within_the_ttl_however_long_it_waits(tenant, idle, cached):
    simulation = Simulation(0, working=12)
    simulation.pool.allowances.set_tenants([replace(each, cache_ttl=10) for each in TENANTS], 0)
    simulation.run(simulation.submit(tenant, [[2] * 17], 0))
    simulation.disk.work(simulation.random, 100)
    simulation.now += idle - 1
    simulation.submit("a", [[3] * 40], 8)
    simulation.step()
    (repeat,) = simulation.submit(tenant, [[2] * 17], 0)
    simulation.step()
    assert not repeat.lease
    simulation.now += 1000
    assert simulation.run([repeat])[0].claim.cached_tokens == cached


def test_the_ttl_starts_when_the_last_choice_of_a_request_ends():
    simulation = Simulation(0, working=12)
    first, second = simulation.submit("c", [[2] * 9, [3] * 44], 0)
    simulation.run([first])
    simulation.now += 1000
    simulation.run([second])
    assert simulation.run(simulation.submit("c", [[2] * 9], 0))[0].claim.cached_tokens == 8


@pytest.mark.parametrize("tenant", ["b", "e"], ids=["memory", "disk"])
def test_a_ttl_that_is_lowered_holds_for_a_request_that_was_running(tenant):
    simulation = Simulation(0)
    running = simulation.submit(tenant, [[2] * 17], 8)
    simulation.step()
    simulation.pool.allowances.set_tenants([replace(each, cache_ttl=3) for each in TENANTS], simulation.now)
    simulation.run(running)
    assert any(simulation.kept(tenant))
    simulation.now += 3
    assert simulation.run(simulation.submit(tenant, [[2] * 17], 0))[0].claim.cached_tokens == 0


def test_the_time_that_a_schemas_masks_take_is_charged_to_its_tenant():
    simulation = Simulation(0)
    forward = simulation.forward

    def one_tick_long(chunks):
        simulation.now += 1
        return forward(chunks)

    def three_ticks_long():
        simulation.now += 3

    simulation.forward = one_tick_long
    guide = SimpleNamespace(forbidden=three_ticks_long, take=lambda token: None, complete=False)
    (costly,) = simulation.submit("a", [[1]], 40, guide=guide)
    simulation.run(simulation.submit("b", [[1]], 40))
    assert len(costly.ids) == 1 + 40 // 4


def test_a_page_that_waits_to_be_written_hits_and_counts_against_its_own_tenant():
    simulation = Simulation(0)
    for cached in (0, 16):
        (sequence,) = simulation.submit("e", [[2] * 17], 0)
        simulation.step(disk_jobs=0)
        assert (sequence.claim.cached_tokens, simulation.pool.pages.in_use) == (cached, {"e": 4})
    assert not simulation.disk.files


def test_a_page_that_was_evicted_from_the_disk_misses_though_its_write_is_slow():
    simulation = Simulation(0, working=36)
    for ids, cached in (([2] * 9, 0), ([3] * 41, 0), ([2] * 9, 0)):
        (sequence,) = simulation.submit("e", [ids], 0)
        while not simulation.endings[sequence]:
            simulation.step(disk_jobs=0)
        assert sequence.claim.cached_tokens == cached
