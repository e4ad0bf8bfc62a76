"""What happens to each head between its projection and attention: a norm, and the rotary embedding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, part_of
from partywall.engine.kernels.host import LANES
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.norms import inverse_deviation
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.vector import load, store


def norm_heads(program: Program, qkv: Rows, weights: NDArray[Any], epsilon: float) -> None:
    """RMS-normalise the first heads of each row in place. `weights` is [head, dimension]."""
    arrays = (np.ascontiguousarray(weights, np.float32), np.array([epsilon], np.float32))
    program.add(_norm_heads, qkv.padded, qkv.stride, *weights.shape, *arrays)


def rotate(
    program: Program,
    qkv: Rows,
    heads: int,
    head_dim: int,
    table: NDArray[np.float32],
    positions: NDArray[np.int32],
) -> None:
    """Rotate the first `heads` of each row in place, as far into each as `table` is wide.

    A row of `table` is a position's cosines, then its sines.
    """
    program.add(_rotate, qkv.padded, qkv.stride, heads, head_dim, table, table.shape[1], positions)


def _norm_heads(
    part: int, parts: int, rows: int, scratch: Pointer,
    qkv: Pointer, stride: int, heads: int, head_dim: int, weights: Pointer, epsilon: Pointer,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        for head in range(heads):
            x = at(qkv, row * stride + head * head_dim)
            scale = inverse_deviation(x, head_dim, 0.0, epsilon[0])
            for i in range(head_dim):
                x[i] = x[i] * scale * weights[head * head_dim + i]


def _rotate(
    part: int, parts: int, rows: int, scratch: Pointer,
    qkv: Pointer, stride: int, heads: int, head_dim: int, table: Pointer, rotated: int, positions: Pointer,
) -> None:  # fmt: skip
    half = rotated // 2
    whole = half - half % LANES
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        cos = at(table, positions[row] * rotated)
        sin = at(cos, half)
        for head in range(heads):
            x = at(qkv, row * stride + head * head_dim)
            y = at(x, half)
            for i in range(0, whole, LANES):
                xs, ys, c, s = load(x, i, LANES), load(y, i, LANES), load(cos, i, LANES), load(sin, i, LANES)
                store(x, i, xs * c - ys * s)
                store(y, i, ys * c + xs * s)
            for i in range(whole, half):
                x[i], y[i] = x[i] * cos[i] - y[i] * sin[i], y[i] * cos[i] + x[i] * sin[i]
