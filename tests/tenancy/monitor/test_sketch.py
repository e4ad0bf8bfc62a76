from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.core.scope import Narrowing
from partywall.tenancy.monitor.runs import RELATED
from partywall.tenancy.monitor.sketch import Sketcher, distance_of

ids = st.integers(0, 2**32 - 1)


def distance(first, second):
    one, other = Sketcher(b"key").sketch([first, second], Narrowing())
    return (one.shingles ^ other.shingles).bit_count()


@settings(derandomize=True, deadline=None)
@given(st.lists(ids), st.lists(ids, min_size=1, max_size=12), st.lists(ids, max_size=12), st.lists(ids))
def test_a_change_in_one_span_has_a_bounded_distance(head, one, other, tail):
    assert distance(head + one + tail, head + other + tail) <= distance_of(max(len(one), len(other)))


def test_one_token_shows_anywhere_in_a_long_prompt():
    prompt = Random(0).choices(range(50_000), k=20_000)
    for place in (0, 1, 9_999, 19_999):
        assert distance(prompt, [*prompt[:place], 50_001, *prompt[place + 1 :]]) in (6, 8)


def test_unrelated_prompts_are_far_apart():
    rng = Random(0)
    assert all(
        distance(rng.choices(range(9), k=200), rng.choices(range(9), k=200)) > RELATED for _ in range(50)
    )


@pytest.mark.parametrize("step", [1, 2, 256, 2**16])
def test_evenly_spaced_ids_spread_like_any_others_under_every_key(step):
    prompt = range(0, 200 * step, step)
    for key in range(100):
        [sketch] = Sketcher(bytes([key])).sketch([prompt], Narrowing())
        assert 105 < sketch.shingles.bit_count() < 175  # 203 random flips leave 140 bits set, give or take 8


def test_a_sketch_depends_on_the_key():
    prompt = range(200)
    one, other = (Sketcher(key).sketch([prompt], Narrowing(user="ann"))[0] for key in (b"one", b"other"))
    assert (one.shingles ^ other.shingles).bit_count() > RELATED
    assert one.digest != other.digest
    assert one.user != other.user
