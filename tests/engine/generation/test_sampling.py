import numpy as np
import pytest

from partywall.core.jobs import Sampling
from partywall.engine.generation.sampling import Sampler, logprob

TOKENS = [700, 3, 256, 999]  # in different blocks of the running sum
LOGITS = np.full(1000, -100, np.float32)
LOGITS[TOKENS] = np.log([0.4, 0.3, 0.2, 0.1])


def draws(count, prompt=(), eos=(), stream=0, **settings):
    sampler = Sampler(Sampling(**{"seed": 1, **settings}), prompt, frozenset(eos), stream)
    return [sampler.choose(LOGITS) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_k": 5000}, [4, 3, 2, 1]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        ({"min_p": 0.6}, [4, 3, 0, 0]),
        ({"logit_bias": {999: np.log(5), 3: -100}}, [4, 0, 2, 5]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings, weights):
    shares = np.bincount(draws(3000, **settings), minlength=1000)[TOKENS] / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert [share > 0 for share in shares] == [weight > 0 for weight in weights]


def test_a_seed_repeats_and_each_choice_has_its_own_numbers():
    assert draws(50) == draws(50) != draws(50, stream=1)
    assert draws(50, seed=-1) != draws(50, seed=None) != draws(50, seed=None)


def test_penalties():
    assert draws(5, temperature=0, presence_penalty=1) == [700, 3, 256, 700, 700]
    assert draws(5, temperature=0, frequency_penalty=1) == [700, 3, 256, 700, 3]
    assert draws(2, prompt=[700], temperature=0, presence_penalty=2) == [700, 3]
    assert draws(2, prompt=[700], temperature=0, repetition_penalty=2) == [3, 256]


def test_min_tokens_holds_back_the_end_token():
    assert draws(3, eos=[700], temperature=0, min_tokens=2) == [3, 3, 700]


def test_logprobs_are_normalised_and_sorted():
    result = logprob(LOGITS + 5, 256, 2)
    assert result.value == pytest.approx(np.log(0.2), abs=1e-5)
    assert [token for token, _ in result.top] == [700, 3]
