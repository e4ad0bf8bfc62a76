"""Attention against NumPy, on odd shapes, and bit for bit however a sequence is cut."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from partywall.engine.kernels.attention.attend import attend
from partywall.engine.kernels.attention.scratch import MAX_HEAD_DIM
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.paged import KVLayout, KVPages, RowLayout, write_kv
from partywall.engine.kernels.program import Program
from tests.support.kernels import rows_of

# The pages' type, whether the model is quantised, and the tolerance.
KINDS = {
    "floats": ("float32", False, 2e-5),
    "int16 pages": ("int16", False, 5e-4),
    "integers": ("int16", True, 2e-3),
}


def attention(team, kind, qkv, kv_heads, window=None, step=None):
    """`qkv` is [position, head, dimension], and goes in `step` rows at a time."""
    length, heads, head_dim = len(qkv), qkv.shape[1] - 2 * kv_heads, qkv.shape[2]
    kv = KVPages(KVLayout(1, heads, kv_heads, head_dim, *KINDS[kind][:2]), 25)
    kv.memory.view(np.float32)[:] = np.nan  # slots that were never written must never count
    pages = np.random.default_rng(0).permutation(25).tolist()
    program, placement = Program(), RowLayout(length, 25)
    source, out = rows_of(qkv.reshape(length, -1)), Rows.allocate(length, heads * head_dim)
    write_kv(program, source, kv, 0, placement)
    attend(program, source, kv, 0, placement, out, reach=window and window - 1)
    results = []
    for start in range(0, length, step or length):
        count = min(step or length, length - start)
        source.values[:count] = qkv[start : start + count].reshape(count, -1)
        placement.clear()
        placement.add(start, count, pages)
        team.run(program, count)
        results.append(out.values[:count].copy())
    return np.concatenate(results)


def reference(qkv, kv_heads, window=None):
    length, heads, head_dim = len(qkv), qkv.shape[1] - 2 * kv_heads, qkv.shape[2]
    q, k, v = np.split(qkv.transpose(1, 0, 2), [heads, heads + kv_heads])
    age = np.subtract.outer(np.arange(length), np.arange(length))
    scores = q @ k.repeat(heads // kv_heads, 0).transpose(0, 2, 1) / head_dim**0.5
    scores[:, (age < 0) | (age >= (window or length))] = -np.inf
    weights = np.exp(scores - scores.max(2, keepdims=True))
    outputs = (weights / weights.sum(2, keepdims=True)) @ v.repeat(heads // kv_heads, 0)
    return outputs.transpose(1, 0, 2).reshape(length, -1)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(
    length=st.integers(1, 400),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    head_dim=st.sampled_from([2, 7, 20, 32, 64, 80, 128, MAX_HEAD_DIM]),
    window=st.none() | st.integers(1, 200),
    chunk=st.integers(1, 150),
)
@example(length=400, kv_heads=1, group=3, head_dim=20, window=50, chunk=1)
def test_attention(teams, kind, length, kv_heads, group, head_dim, window, chunk):
    qkv = np.random.default_rng(length).normal(size=(length, kv_heads * (group + 2), head_dim))
    whole = attention(teams[1], kind, qkv, kv_heads, window)
    np.testing.assert_allclose(whole, reference(qkv, kv_heads, window), atol=KINDS[kind][2])
    assert np.array_equal(attention(teams[0], kind, qkv, kv_heads, window, chunk), whole)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(
    length=st.integers(1, 400),
    unseen=st.integers(0, 30),
    reach=st.none() | st.integers(0, 200),
    is_biased=st.booleans(),
)
@example(length=300, unseen=30, reach=5, is_biased=True)
def test_attention_in_both_directions(teams, kind, length, unseen, reach, is_biased):
    """No row sees the last `unseen` keys, so some may see none at all."""
    random, visible = np.random.default_rng(length), max(length - unseen, 1)
    qkv = random.normal(size=(length, 4, 20))
    biases = random.normal(size=(2, 2 * length + 1)).astype(np.float32) * is_biased
    kv, placement = KVPages(KVLayout(1, 2, 1, 20, *KINDS[kind][:2]), 50), RowLayout(length, 50)
    program, source, out = Program(), rows_of(qkv.reshape(length, -1)), Rows.allocate(length, 40)
    write_kv(program, source, kv, 0, placement)
    attend(program, source, kv, 0, placement, out, reach=reach, biases=biases if is_biased else None)
    placement.add(0, length, range(50), visible)
    teams[1].run(program, length)

    distance = np.arange(length) - np.arange(length)[:, None]
    weights = np.exp(np.einsum("qhd,kd->hqk", qkv[:, :2], qkv[:, 2]) / 20**0.5 + biases[:, length + distance])
    weights *= (np.abs(distance) <= (length if reach is None else reach)) & (np.arange(length) < visible)
    expected = weights @ qkv[:, 3] / np.maximum(weights.sum(2, keepdims=True), 1e-30)
    np.testing.assert_allclose(out.values, np.hstack(expected), atol=KINDS[kind][2])


@pytest.mark.parametrize("size", [0.0, 0.5, 1e6])
def test_no_integer_sum_overflows(teams, size):
    """Every query, key and value is flat, but half of the keys and values point the other way."""
    qkv = np.full((300, 3, MAX_HEAD_DIM), size)
    qkv[1::2, 1:] *= -1
    np.testing.assert_allclose(attention(teams[0], "integers", qkv, 1), reference(qkv, 1), rtol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("head", [0, 1, 2], ids=["query", "key", "value"])
def test_a_value_that_is_not_finite_shows_in_its_own_row(teams, kind, bad, head):
    qkv = np.ones((1, 3, 20))
    qkv[0, head, 19] = bad
    assert not np.isfinite(attention(teams[0], kind, qkv, 1)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_longer_sequence_left_in_scratch_never_counts(teams, kind):
    qkv = np.random.default_rng(0).normal(size=(5, 3, 20))
    attention(teams[0], kind, np.full((128, 3, 20), np.nan), 1)
    np.testing.assert_allclose(attention(teams[0], kind, qkv, 1), reference(qkv, 1), atol=KINDS[kind][2])


def test_rows_beyond_their_pages_are_refused():
    with pytest.raises(ValueError, match="don't fit"):
        RowLayout(64, 64).add(10, 7, [0])
