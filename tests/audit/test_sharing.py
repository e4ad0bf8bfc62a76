"""The experiment and its statistics, on simulated endpoints."""

import math
import random
from itertools import count

import pytest

from partywall.audit.sharing import Reading, check_isolation, compare
from partywall.audit.significance import ALPHA, ks_test, lead, lead_needed
from tests.audit.small_server import common_length


@pytest.fixture(autouse=True)
def seeded_shuffles():
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)


def prompts(length=20):
    serial = count()
    return lambda: [next(serial) for _ in range(length)]


def noise_without_effect(rng):
    """Times that depend on the moment and never on the prompt: drift, load steps, cycles, stalls and ties."""
    slope, walk_step = rng.uniform(-0.01, 0.01), rng.choice([0, 0.05])
    period, swing = rng.choice([2, 3, 4, 8, 50]), rng.choice([0, 1])
    step_at, spread, digits = rng.randrange(200), rng.choice([0.001, 0.1, 0.5]), rng.choice([1, 6])
    clock, walk = count(), 0

    async def send(_):
        nonlocal walk
        now = next(clock)
        walk += rng.gauss(0, walk_step)
        level = slope * now + walk + swing * (now % period) / period + (now > step_at)
        return Reading(round(math.exp(rng.gauss(level, spread)) + 20 * (rng.random() < 0.02), digits))

    return send


async def test_none_of_1000_noisy_drifting_runs_without_an_effect_says_leak():
    rng = random.Random(1)
    for _ in range(1000):
        send = noise_without_effect(rng)
        assert not (await compare(send, send, prompts(), samples=rng.choice([24, 40, 40, 100]))).shared


async def test_those_runs_would_raise_false_alarms_at_a_loose_level():
    rng = random.Random(1)
    sends = [noise_without_effect(rng) for _ in range(200)]
    alarms = sum([(await compare(s, s, prompts(), samples=20, alpha=0.2)).shared for s in sends])
    assert 10 <= alarms <= 50


def simulated(*, shared, counts, saving=1.0, reach=1.0):
    rng, last, sent = random.Random(2), {}, []

    def party(name):
        async def send(prompt):
            scope = None if shared else name
            cached = common_length(prompt, last.get(scope, [])) * (rng.random() < reach)
            last[scope] = prompt
            sent.append(prompt)
            return Reading(rng.gauss(2 - saving * cached / len(prompt), 0.1), cached if counts else None)

        return send

    return party("a"), party("b"), sent


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("shared", [True, False])
async def test_the_quick_check_tells_a_shared_cache_from_an_isolated_one(shared, counts):
    a, b, sent = simulated(shared=shared, counts=counts)
    result = await check_isolation(a, b, prompts())
    assert (result.own_repeat_hits, result.other_party_hits, result.by_counts) == (True, shared, counts)
    assert (len(sent) == 28) == counts


async def test_a_clear_effect_stops_at_the_first_look_and_a_weak_one_later():
    clear = await compare(*simulated(shared=True, counts=False)[:2], prompts(), samples=250)
    weak = await compare(*simulated(shared=True, counts=False, saving=0.12)[:2], prompts(), samples=250)
    assert (clear.by_timing, len(clear.hits)) == (True, 20)
    assert weak.by_timing
    assert len(weak.hits) > 45


async def test_counts_convict_a_cache_that_only_some_probes_reach():
    a, b, _ = simulated(shared=True, counts=True, saving=0, reach=0.3)
    result = await compare(a, b, prompts(), samples=60)
    assert (result.by_counts, result.by_timing) == (True, False)


async def test_a_run_stops_early_only_when_the_best_ending_would_not_be_significant():
    result = await compare(*simulated(shared=False, counts=False)[:2], prompts(), samples=40)
    hits, misses = result.seconds
    assert len(hits) < 30
    best = hits + [-math.inf] * (40 - len(hits)), misses + [math.inf] * (40 - len(misses))
    assert ks_test(*best)[1] >= result.alpha


async def test_the_level_is_divided_among_the_looks():
    result = await compare(*simulated(shared=True, counts=False)[:2], prompts(), samples=45)
    assert result.alpha == ALPHA / 3  # at 20, 30 and 45


@pytest.mark.parametrize("samples", [15, 24, 40, 250])
def test_the_smallest_effect_is_where_scipy_turns_significant(samples):
    needed = lead_needed(samples, ALPHA)
    for shift in (needed - 1, needed):
        hits, misses = range(samples), range(shift, shift + samples)
        assert lead(hits, misses) == shift
        assert (ks_test(hits, misses)[1] < ALPHA) == (shift == needed)


def test_fourteen_samples_are_never_enough():
    assert lead_needed(14, ALPHA) == 15
