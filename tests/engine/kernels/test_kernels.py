"""The kernels against NumPy, on odd shapes, and bit for bit across batches."""

import os
import subprocess
import sys
from math import erf

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.engine.kernels import host
from partywall.engine.kernels.attention import attend
from partywall.engine.kernels.linear import Then, linear
from partywall.engine.kernels.matrix import Matrix, interleave
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.norms import layer_norm, rms_norm
from partywall.engine.kernels.paged import KVLayout, KVPages, RowLayout, write_kv
from partywall.engine.kernels.program import Program, Team

FORMATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "int8": np.float32}


@pytest.fixture(scope="module")
def teams():
    both = Team(1), Team(3)
    yield both
    for team in both:
        team.close()


def rows_of(values):
    """With NaN in the padding, which no result may depend on."""
    rows = Rows.allocate(*values.shape)
    rows.padded[:] = np.nan
    rows.values[:] = values
    return rows


@pytest.mark.parametrize("stored", FORMATS)
@settings(max_examples=25)
@given(
    count=st.integers(1, 300),
    inputs=st.integers(1, 200),
    outputs=st.integers(1, 300),
    then=st.sampled_from(Then),
)
def test_linear(teams, stored, count, inputs, outputs, then):
    random = np.random.default_rng(count)
    x, before = random.normal(size=(count, inputs)), random.normal(size=(count, outputs))
    weights = (random.normal(size=(2, outputs, inputs)) / inputs**0.5).astype(FORMATS[stored])
    biases = random.normal(size=(2, outputs))
    packed = (interleave(*weights), interleave(*biases)) if then == Then.SWIGLU else (weights[0], biases[0])
    matrix = Matrix.pack(Arena(), *packed, int8=stored == "int8")

    def run(team, rows):
        program, out = Program(), rows_of(before[rows])
        linear(program, rows_of(x[rows]), matrix, out, then)
        team.run(program, len(out.values))
        return out.values

    y, up = (x @ weight.astype(np.float64).T + bias for weight, bias in zip(weights, biases, strict=True))
    expected = {
        Then.STORE: lambda: y,
        Then.ADD: lambda: y + before,
        Then.GELU: lambda: y * (1 + np.vectorize(erf)(y / 2**0.5)) / 2,
        Then.SWIGLU: lambda: y / (1 + np.exp(-y)) * up,
    }[then]()
    batched = run(teams[1], slice(None))
    tolerance = 0.1 if stored == "int8" else 2e-5
    np.testing.assert_allclose(batched, expected, atol=tolerance, rtol=tolerance)
    for rows in (slice(0, 1), slice(count // 2, count // 2 + 3)):
        assert np.array_equal(run(teams[0], rows), batched[rows])
    if stored != "int8":
        assert np.array_equal(matrix.rows(np.arange(len(packed[0]))), packed[0].astype(np.float32))


@settings(max_examples=20)
@given(count=st.integers(1, 20), width=st.integers(2, 200))
def test_norms(teams, count, width):
    random = np.random.default_rng(width)
    x, (weight, bias) = random.normal(1, 3, (count, width)), random.normal(size=(2, width))
    program, rows, out = Program(), rows_of(x), Rows.allocate(count, width)
    rms_norm(program, rows, weight, 1e-2, out)
    layer_norm(program, rows, weight, bias, 1e-2)
    teams[1].run(program, count)
    np.testing.assert_allclose(
        out.values, x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-2) * weight, atol=1e-5
    )
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2)
    np.testing.assert_allclose(rows.values, standard * weight + bias, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@settings(max_examples=20)
@given(
    length=st.integers(1, 400),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    head_dim=st.sampled_from([2, 20, 32, 64, 80, 128]),
    window=st.none() | st.integers(1, 200),
    chunk=st.integers(1, 150),
)
def test_attention(teams, dtype, length, kv_heads, group, head_dim, window, chunk):
    random, heads = np.random.default_rng(length), kv_heads * group
    qkv = random.normal(size=(length, heads + 2 * kv_heads, head_dim))
    pages = random.permutation(25).tolist()

    def run(team, step):
        kv = KVPages(KVLayout(1, heads, kv_heads, head_dim, dtype), 25)
        kv.memory.view(np.float32)[:] = np.nan  # slots that were never written must never count
        program, placement = Program(), RowLayout(length, 25)
        source, out = rows_of(qkv.reshape(length, -1)), Rows.allocate(length, heads * head_dim)
        write_kv(program, source, kv, 0, placement)
        attend(program, source, kv, 0, placement, out, window)
        results = []
        for start in range(0, length, step):
            count = min(step, length - start)
            source.values[:count] = qkv[start : start + count].reshape(count, -1)
            placement.clear()
            placement.add(start, count, pages)
            team.run(program, count)
            results.append(out.values[:count].copy())
        return np.concatenate(results)

    q, k, v = np.split(qkv.transpose(1, 0, 2), [heads, heads + kv_heads])
    scores = q @ k.repeat(group, 0).transpose(0, 2, 1) / head_dim**0.5
    age = np.subtract.outer(np.arange(length), np.arange(length))
    weights = np.exp(scores) * ((age >= 0) & (age < (window or length)))
    expected = (weights / weights.sum(2, keepdims=True)) @ v.repeat(group, 0)
    whole = run(teams[1], length)
    np.testing.assert_allclose(
        whole, expected.transpose(1, 0, 2).reshape(length, -1), atol=2e-5 if dtype == "float32" else 5e-4
    )
    assert np.array_equal(run(teams[0], chunk), whole)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("column", [20, 59], ids=["key", "value"])
def test_int16_pages_hide_no_value_that_is_not_finite(teams, bad, column):
    kv, placement, program = KVPages(KVLayout(1, 1, 1, 20, "int16"), 1), RowLayout(1, 1), Program()
    source, out = rows_of(np.ones((1, 60))), Rows.allocate(1, 20)
    source.values[0, column] = bad
    placement.add(0, 1, [0])
    write_kv(program, source, kv, 0, placement)
    attend(program, source, kv, 0, placement, out)
    teams[0].run(program, 1)
    assert not np.isfinite(out.values).all()


def test_rows_beyond_their_pages_are_refused():
    with pytest.raises(ValueError, match="don't fit"):
        RowLayout(64, 64).add(10, 7, [0])


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ or not host.IS_X86, reason="names x86 targets")
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_other_processors(name, features):
    if features and not host.HAS_FMA:
        pytest.skip("this processor can't run AVX2 code")
    env = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", __file__], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
