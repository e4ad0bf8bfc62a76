"""Each weight format against NumPy, on odd shapes and the worst rows, and bit for bit across batches."""

from math import erf
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from partywall.config.models import Quantization
from partywall.core.errors import SetupError
from partywall.engine.kernels.compiler import run_now
from partywall.engine.kernels.formats import FORMATS, int8
from partywall.engine.kernels.formats.int16 import Int16Matrix
from partywall.engine.kernels.host import HAS_AMX
from partywall.engine.kernels.linear import Then
from partywall.engine.kernels.matrix import interleave
from partywall.engine.kernels.memory import Arena
from partywall.engine.kernels.rounding import MAX_INPUTS
from tests.support.kernels import multiply

INTEGERS = get_args(Quantization)
STORED = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Of a result whose rows and weights are random, against its usual size.
TOLERANCES = {**dict.fromkeys(STORED, 2e-5), "int16": 1.5e-3, "int8": 0.08, "int4": 0.6}


def pack(name, weight, bias=None):
    return FORMATS[None if name in STORED else name](Arena(), weight, bias)


def test_every_format_can_be_configured():
    assert set(FORMATS) == {None, *INTEGERS}


@pytest.mark.parametrize("name", TOLERANCES)
@settings(max_examples=25)
@given(
    count=st.integers(1, 300),
    inputs=st.integers(1, 200),
    outputs=st.integers(1, 300),
    then=st.sampled_from(Then),
)
@example(count=300, inputs=200, outputs=300, then=Then.STORE)
def test_linear(teams, name, count, inputs, outputs, then):
    random = np.random.default_rng(count)
    x, before = random.normal(size=(count, inputs)), random.normal(size=(count, outputs))
    weights = (random.normal(size=(2, outputs, inputs)) / inputs**0.5).astype(STORED.get(name, np.float32))
    biases = random.normal(size=(2, outputs))
    packed = (interleave(*weights), interleave(*biases)) if then >= Then.SWIGLU else (weights[0], biases[0])
    matrix = pack(name, *packed)

    y, up = (x @ weight.astype(np.float64).T + bias for weight, bias in zip(weights, biases, strict=True))
    expected = {
        Then.STORE: lambda: y,
        Then.ADD: lambda: y + before,
        Then.GELU: lambda: y * (1 + np.vectorize(erf)(y / 2**0.5)) / 2,
        Then.ROUGH_GELU: lambda: y * (1 + np.vectorize(erf)(y / 2**0.5)) / 2,
        Then.SWIGLU: lambda: y / (1 + np.exp(-y)) * up,
        Then.GEGLU: lambda: y * (1 + np.vectorize(erf)(y / 2**0.5)) / 2 * up,
        Then.TANH_GEGLU: lambda: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2 * up,
    }[then]()
    batched = multiply(teams[1], x, matrix, then, before)
    sizes = 1 + np.abs(y) + np.abs(up) * (then >= Then.SWIGLU)
    assert (np.abs(batched - expected) < TOLERANCES[name] * sizes).all()
    # A lone row, a low tile and a tall one each have a kernel of their own.
    for rows in (slice(0, 1), slice(count // 2, count // 2 + 3), slice(-12, None)):
        assert np.array_equal(multiply(teams[0], x[rows], matrix, then, before[rows]), batched[rows])


@pytest.mark.parametrize(("name", "limit"), [("int16", 2.5e-4), ("int8", 0.011), ("int4", 0.08)])
def test_the_usual_error(teams, name, limit):
    x, weight = np.random.default_rng(0).normal(size=(2, 100, 576)).astype(np.float32)
    exact = x @ weight.T
    assert limit / 2 < np.std(multiply(teams[0], x, pack(name, weight)) - exact) / exact.std() < limit


@pytest.mark.skipif(not HAS_AMX, reason="needs Intel's matrix unit")
def test_the_matrix_unit_gives_int16_the_bits_of_the_vector_unit(teams):
    x, weight = np.random.default_rng(0).normal(size=(2, 100, 200)).astype(np.float32)
    on_vectors = multiply(teams[0], x, Int16Matrix(Arena(), weight))
    assert np.array_equal(multiply(teams[0], x, pack("int16", weight)), on_vectors)


def test_an_outlier_leaves_int8_its_levels(teams):
    x, weight = np.random.default_rng(0).normal(size=(2, 100, 576)).astype(np.float32)
    x[:, 7], weight[:, 7] = 200, 0  # unrotated, its step of 200 / 127 would be an error of 0.45
    exact = x @ weight.T
    assert np.std(multiply(teams[0], x, pack("int8", weight)) - exact) / exact.std() < 0.12


@pytest.mark.parametrize("name", [*STORED, "int16", "int8"])
def test_embeddings_are_read_back(name):
    weight = np.random.default_rng(0).normal(size=(150, 70)).astype(STORED.get(name, np.float32))
    indexes = np.array([149, 0, 64, 33, 33])
    found, tolerance = pack(name, weight).rows(indexes), {"int16": 2e-4, "int8": 0.08}.get(name, 0)
    np.testing.assert_allclose(found, weight[indexes].astype(np.float32), rtol=0, atol=tolerance)


def worst_rows(inputs):
    """Times themselves and their opposites, these make the largest sums, before and after int8's rotation."""
    flat = np.ones(inputs, np.float32)
    flat_once_rotated = flat.copy()
    run_now(int8._rotate_back, flat_once_rotated, inputs)
    # Every level of this one is rounded up, and so its norm grows the most.
    rounded_up = (np.arange(inputs) < (46_000 / 254.51) ** 2).astype(np.float32)
    rows = np.stack([flat, flat_once_rotated, rounded_up, np.arange(inputs) == 3, np.arange(inputs) < 2])
    return np.concatenate([rows, -rows]).astype(np.float32)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("inputs", [64, MAX_INPUTS])
@pytest.mark.parametrize("size", [1.0, 1e30, 1e-20])
def test_no_sum_overflows(teams, name, inputs, size):
    rows = worst_rows(inputs)
    matrix, norms = pack(name, rows), np.linalg.norm(rows, axis=1)
    exact = rows.astype(np.float64) @ rows.T
    found = multiply(teams[0], rows * size, matrix)
    assert (np.abs(found / size - exact) < (0.1 if name == "int4" else 0.01) * np.outer(norms, norms)).all()
    for index, row in enumerate(rows):
        assert np.array_equal(multiply(teams[0], row[None] * size, matrix)[0], found[index])


@pytest.mark.parametrize("name", INTEGERS)
def test_the_largest_floats_have_a_scale(teams, name):
    found = multiply(teams[0], np.full((1, 64), 3e38), pack(name, np.full((1, 64), 1e-9, np.float32)))
    assert found[0, 0] == pytest.approx(64 * 3e29, rel=0.1)


@pytest.mark.parametrize("name", INTEGERS)
def test_a_row_too_long_for_a_sum_is_refused(name):
    with pytest.raises(SetupError, match="overflow"):
        pack(name, np.ones((1, MAX_INPUTS + 1), np.float32))


@pytest.mark.parametrize("name", INTEGERS)
def test_zeros_give_just_the_bias(teams, name):
    x, weight = np.ones((2, 3, 70), np.float32)
    x[0], x[1], weight[2], bias = 0, 1e-44, 0, np.array([0.5, -1, 2], np.float32)
    found = multiply(teams[0], x, pack(name, weight, bias))
    assert np.array_equal(found[:2], [bias, bias])
    assert found[2, 2] == 2


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 69])
def test_what_is_not_finite_shows_and_spoils_nothing_else(teams, name, bad, column):
    x, weight = np.random.default_rng(0).normal(size=(2, 20, 70)).astype(np.float32)
    expected = multiply(teams[0], x, pack(name, weight))
    x[4, column] = weight[9, column] = bad
    found = multiply(teams[0], x, pack(name, weight))
    spoiled = np.logical_or.outer(np.arange(20) == 4, np.arange(20) == 9)
    assert not np.isfinite(found[spoiled]).any()
    assert np.array_equal(found[~spoiled], expected[~spoiled])
