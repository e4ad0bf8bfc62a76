import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.norms import layer_norm, rms_norm
from partywall.engine.kernels.program import Program
from tests.support.kernels import rows_of


@settings(max_examples=20)
@given(count=st.integers(1, 20), width=st.integers(2, 200))
def test_norms(teams, count, width):
    random = np.random.default_rng(width)
    x, (weight, bias) = random.normal(1, 3, (count, width)), random.normal(size=(2, width))
    program, rows, out = Program(), rows_of(x), Rows.allocate(count, width)
    rms_norm(program, rows, weight, 1e-2, out)
    layer_norm(program, rows, weight, bias, 1e-2, rows)
    teams[1].run(program, count)
    np.testing.assert_allclose(
        out.values, x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-2) * weight, atol=1e-5
    )
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2)
    np.testing.assert_allclose(rows.values, standard * weight + bias, atol=1e-5)
