"""Constant factors. Folding one into weights would cost them their stored precision, or twice the memory."""

import numpy as np

from partywall.engine.kernels.compiler import Pointer, at, part_of
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program


def scale(program: Program, x: Rows, width: int, factor: float) -> None:
    """Multiply the first `width` values of each row, in place."""
    program.add(_scale, x.padded, x.stride, width, np.array([factor], np.float32))


def add_scaled(program: Program, x: Rows, factor: float, out: Rows) -> None:
    program.add(
        _add_scaled, x.padded, x.stride, out.padded, out.stride, x.width, np.array([factor], np.float32)
    )


def _scale(
    part: int, parts: int, rows: int, scratch: Pointer, x: Pointer, stride: int, width: int, factor: Pointer
) -> None:
    by = factor[0]
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        values = at(x, row * stride)
        for i in range(width):
            values[i] *= by


def _add_scaled(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, out: Pointer, out_stride: int, width: int, factor: Pointer,
) -> None:  # fmt: skip
    by = factor[0]
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        source, target = at(x, row * x_stride), at(out, row * out_stride)
        for i in range(width):
            target[i] += source[i] * by
