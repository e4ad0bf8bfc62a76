"""What turns one input's states into its result, built a step at a time.

It sees one input at a time, so a batch can't change a bit of it. Nothing here calls BLAS, whose threads
would fight the kernels' for the cores.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from partywall.core.vectors import Floats, unit_length
from partywall.engine.kernels.formats.stored import StoredMatrix
from partywall.engine.kernels.linear import linear
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.program import Program, Team
from partywall.engine.models.weights import Dense

Step = Callable[[Floats], Floats]
"""From [row, width] to the same, though either size may change."""

ACTIVATIONS: dict[str, Step] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
}


def _weighted_mean(rows: Floats) -> Floats:
    weights = np.arange(1, len(rows) + 1, dtype=np.float32)[:, None]
    mean: Floats = (rows * weights).sum(axis=0) / weights.sum()
    return mean


# By sentence-transformers' names.
POOLING_MODES: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / math.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
}
_ONE_TOKEN: dict[tuple[str, ...], slice] = {("cls",): slice(1), ("lasttoken",): slice(-1, None)}


class Head:
    def __init__(self, width: int, team: Team, max_rows: int) -> None:
        self.width = width
        self.tokens = slice(None)  # those whose states it reads
        self._team, self._max_rows = team, max_rows
        self._arena = Arena()
        self._steps: list[Step] = []

    def __call__(self, states: Floats) -> Floats:
        for step in self._steps:
            states = step(states)
        return states

    def pool(self, *modes: str) -> None:
        """One row, with the result of each mode side by side."""
        self.tokens = _ONE_TOKEN.get(modes, self.tokens)
        self._steps.append(lambda rows: _side_by_side([POOLING_MODES[mode](rows) for mode in modes]))
        self.width *= len(modes)
        self._max_rows = 1

    def dense(self, dense: Dense, activation: str = "identity") -> None:
        outputs = len(dense.weight)
        x, out = Rows.allocate(self._max_rows, self.width), Rows.allocate(self._max_rows, outputs)
        program = Program()
        linear(program, x, StoredMatrix(self._arena, dense.weight, dense.bias), out)

        def multiply(rows: Floats) -> Floats:
            x.values[: len(rows)] = rows
            self._team.run(program, len(rows))
            return out.values[: len(rows)].copy()

        self._steps += [multiply, ACTIVATIONS[activation]]
        self.width = outputs

    def layer_norm(self, norm: Dense, epsilon: float) -> None:
        weight, bias = norm.weight.astype(np.float32), norm.bias.astype(np.float32)

        def standardize(rows: Floats) -> Floats:
            centred = rows - rows.mean(axis=1, keepdims=True)
            result: Floats = centred / np.sqrt(rows.var(axis=1, keepdims=True) + epsilon) * weight + bias
            return result

        self._steps.append(standardize)

    def normalize(self) -> None:
        self._steps.append(unit_length)


def _side_by_side(vectors: Sequence[Floats]) -> Floats:
    return np.concatenate(vectors).reshape(1, -1)
