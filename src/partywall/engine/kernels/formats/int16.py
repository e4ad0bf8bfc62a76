"""16-bit weights and rows, with a scale for each whole row."""

import numpy as np

from partywall.engine.kernels.compiler import Pointer, at, inlined, part_of, view
from partywall.engine.kernels.dots import INT16_DOT
from partywall.engine.kernels.formats.integer import (
    WEIGHTS,
    IntegerMatrix,
    rescale_row,
    rescale_tile,
    row_operands,
    tile_operands,
)
from partywall.engine.kernels.host import LANES, PANEL
from partywall.engine.kernels.matrix import ABREAST
from partywall.engine.kernels.rounding import int16_scale
from partywall.engine.kernels.tile import row_product, tile_product
from partywall.engine.kernels.vector import keep_first, load, store

_product = tile_product(PANEL, INT16_DOT)
_row_product = row_product(PANEL, ABREAST, INT16_DOT)


@inlined
def quantize_row(target: Pointer, source: Pointer, width: int, depth: int) -> None:
    scale = int16_scale(source, width)
    inverse = np.float32(1) / scale
    for i in range(0, 2 * depth, LANES):
        store(view(target, np.int16), i, keep_first(load(source, i, LANES), width - i, 0.0) * inverse)
    view(target, np.float32)[depth] = scale


def _quantize(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, width: int, out: Pointer, out_stride: int, depth: int, offset: int,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        quantize_row(at(out, row * out_stride), at(x, row * x_stride), width, depth)


def _multiply_tile(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int,
    ahead: Pointer, pace: int, is_first: int,
) -> None:  # fmt: skip
    _product(height, tile_operands(sums, x, x_stride, panel, at(panel, WEIGHTS), depth, ahead, pace))
    rescale_tile(sums, height, x, x_stride, panel, depth)


def _multiply_row(
    sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int, ahead: Pointer, pace: int
) -> None:
    _row_product(*row_operands(sums, x, panel, panel_bytes, depth), ahead, pace)
    rescale_row(sums, x, panel, panel_bytes, depth)


class Int16Matrix(IntegerMatrix):
    bits, level_type, dot, tile_rows = 16, np.int16, INT16_DOT, INT16_DOT.tile_rows
    quantize, multiply_tile, multiply_row = _quantize, _multiply_tile, _multiply_row
