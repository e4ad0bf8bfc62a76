"""Buffers and products for the kernels' tests."""

import numpy as np

from partywall.engine.kernels.linear import Then, linear
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program


def rows_of(values):
    """With NaN in the padding, which no result may depend on."""
    rows = Rows.allocate(*values.shape)
    rows.padded[:] = np.nan
    rows.values[:] = values
    return rows


def multiply(team, x, matrix, then=Then.STORE, before=None):
    program, out = Program(), rows_of(np.zeros((len(x), matrix.outputs)) if before is None else before)
    linear(program, rows_of(x), matrix, out, then)
    team.run(program, len(x))
    return out.values
