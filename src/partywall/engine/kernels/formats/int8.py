"""8-bit weights and rows, with a scale for each whole row.

A few of a row's values are far larger than the rest, and would leave the others almost no levels. So rows and
weights are first rotated alike, 64 values at a time. That changes no dot product, and spreads each outlier
over its block. It is as accurate as a scale for each 32 values, and keeps scales out of the inner loop.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from partywall.engine.kernels import amx
from partywall.engine.kernels.compiler import Pointer, at, inlined, intrinsic, part_of, run_now, view
from partywall.engine.kernels.dots import INT8_DOT
from partywall.engine.kernels.formats.integer import (
    STARTS,
    WEIGHTS,
    IntegerMatrix,
    rescale_row,
    rescale_tile,
    row_operands,
    tile_operands,
)
from partywall.engine.kernels.host import HAS_AMX, LANES, PANEL
from partywall.engine.kernels.matrix import ABREAST
from partywall.engine.kernels.rounding import SMALLEST_PEAK
from partywall.engine.kernels.tile import row_product, tile_product
from partywall.engine.kernels.vector import (
    emit_fma,
    emit_shuffle,
    fma,
    keep_first,
    lanewise,
    larger_size,
    largest_size,
    load,
    splat,
    store,
)

INT8_MAX = 127

_BLOCK = 64
# Any irregular pattern, so that a block of like values isn't gathered into one.
_SIGN_BITS = 0x9E3779B97F4A7C15
_VECTOR_ROWS = INT8_DOT.tile_rows
_product = tile_product(PANEL, INT8_DOT)
_row_product = row_product(PANEL, ABREAST, INT8_DOT)


@intrinsic
def _flip_signs(_: Any, block: Any, size: Any) -> Any:
    """Also multiplies by `size`."""

    def emit(builder: Any, lanes: Any, sizes: Any) -> Any:
        signs = lanes.type([1.0 - 2 * (_SIGN_BITS >> lane & 1) for lane in range(_BLOCK)])
        return builder.fmul(lanes, builder.fmul(signs, sizes))

    return lanewise((block, size), emit)


@intrinsic
def _hadamard(_: Any, block: Any) -> Any:
    """The Walsh-Hadamard transform. It makes a block 8 times as long, and twice over it only does that."""

    def emit(builder: Any, lanes: Any) -> Any:
        for distance in (1, 2, 4, 8, 16, 32):
            partners = emit_shuffle(builder, lanes, (lane ^ distance for lane in range(_BLOCK)))
            signs = [-1.0 if lane & distance else 1.0 for lane in range(_BLOCK)]
            lanes = emit_fma(builder, lanes, ir.Constant(lanes.type, signs), partners)
        return lanes

    return lanewise((block,), emit)


def _quantize(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, width: int, out: Pointer, out_stride: int, depth: int, offset: int,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        source, target = at(x, row * x_stride), at(out, row * out_stride)
        peaks = splat(SMALLEST_PEAK, _BLOCK)
        for i in range(0, width, _BLOCK):
            # An eighth of the rotated block, since no sum on the way to that can overflow.
            block = _hadamard(_flip_signs(keep_first(load(source, i, _BLOCK), width - i, 0.0), 1 / 64))
            store(scratch, i, block)
            peaks = larger_size(peaks, block)
        peak = largest_size(peaks)
        inverse = np.float32(INT8_MAX) / peak
        for i in range(0, 4 * depth, LANES):
            store(view(target, np.int8), i, fma(load(scratch, i, LANES), inverse, offset))
        view(target, np.float32)[depth] = peak * np.float32(8 / INT8_MAX)


def _rotate_back(values: Pointer, count: int) -> None:
    for i in range(0, count, _BLOCK):
        store(values, i, _flip_signs(_hadamard(load(values, i, _BLOCK)), 1 / 8))


@inlined
def multiply_bytes(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, weights: Pointer, depth: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    if HAS_AMX and height > _VECTOR_ROWS:
        amx.product(height, view(sums, np.int32), at(panel, STARTS), x, x_stride, weights, depth, ahead, pace)
    else:
        _product(height, tile_operands(sums, x, x_stride, panel, weights, depth, ahead, pace))
    rescale_tile(sums, height, x, x_stride, panel, depth)


def _multiply_tile(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int,
    ahead: Pointer, pace: int, is_first: int,
) -> None:  # fmt: skip
    multiply_bytes(sums, height, x, x_stride, panel, at(panel, WEIGHTS), depth, ahead, pace)


def _multiply_row(
    sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int, ahead: Pointer, pace: int
) -> None:
    _row_product(*row_operands(sums, x, panel, panel_bytes, depth), ahead, pace)
    rescale_row(sums, x, panel, panel_bytes, depth)


class Int8Matrix(IntegerMatrix):
    bits, level_type, dot, tile_rows = 8.0, np.int8, INT8_DOT, 2 * amx.SIDE if HAS_AMX else _VECTOR_ROWS
    uses_amx = HAS_AMX
    quantize, multiply_tile, multiply_row = _quantize, _multiply_tile, _multiply_row

    def _read(self, panel: NDArray[np.intp], column: NDArray[np.intp]) -> NDArray[np.float32]:
        levels = super()._read(panel, column)
        run_now(_rotate_back, levels, levels.size)
        return levels
