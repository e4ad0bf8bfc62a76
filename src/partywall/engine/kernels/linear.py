"""Linear layers, with what follows them fused in."""

from enum import IntEnum

from partywall.engine.kernels.activations import gelu, silu
from partywall.engine.kernels.compiler import Pointer, at, routine, share
from partywall.engine.kernels.host import PANEL, TILE_ROWS
from partywall.engine.kernels.matrix import INT8_GROUP, Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.tile import row_product, tile_product
from partywall.engine.kernels.vector import fma, load, splat, store

_ROW_BLOCK = 22 * TILE_ROWS  # rows that stay in the L2 cache while the panels pass by
_LOOK_AHEAD = 32  # inputs
_HALF = PANEL // 2
_ABREAST = -(-48 // PANEL)  # the panels that a lone row takes at once
_product = tile_product(PANEL)
_row_product = row_product(PANEL, _ABREAST)


class Then(IntEnum):
    STORE = 0
    ADD = 1  # to what `out` holds: a residual connection
    GELU = 2
    SWIGLU = 3  # for a matrix made with `interleave`; the output is half as wide


def linear(program: Program, x: Rows, matrix: Matrix, out: Rows, then: Then = Then.STORE) -> None:
    panels, inputs, panel_width = matrix.panels.shape
    written = panels * (_HALF if then == Then.SWIGLU else PANEL)
    if inputs != x.width or not out.width <= written <= out.stride:
        raise ValueError("the matrix doesn't fit its buffers")
    program.add(
        _linear,
        *(x.padded, x.stride, out.padded, out.stride, then),
        *(matrix.panels, panels, inputs, panel_width, matrix.scales, matrix.scales.shape[1], matrix.bias),
        pieces=panels,
    )


def _linear(
    part: int, parts: int, rows: int, sums: Pointer,
    x: Pointer, x_stride: int, out: Pointer, out_stride: int, then: int,
    weights: Pointer, panels: int, inputs: int, width: int, scales: Pointer, groups: int, bias: Pointer,
) -> None:  # fmt: skip
    blocks = -(-rows // _ROW_BLOCK)
    for block in range(blocks):
        block_start, block_end = share(rows, block, blocks)
        tiles = -(-(block_end - block_start) // TILE_ROWS)
        start, end = share(panels * tiles, part, parts)
        while rows == 1 and end - start >= _ABREAST:
            b, panel_scales = at(weights, start * inputs * width), at(scales, start * groups * PANEL)
            _lone_row(sums, x, b, width, inputs, panel_scales, groups)
            for i in range(_ABREAST):
                _finish(at(sums, i * PANEL), at(bias, (start + i) * PANEL), out, start + i, then)
            start += _ABREAST

        for unit in range(start, end):
            panel, tile = divmod(unit, tiles)
            first, last = share(block_end - block_start, tile, tiles)
            row, height = block_start + first, last - first
            a, b = at(x, row * x_stride), at(weights, panel * inputs * width)

            # A panel's first tile reads it from memory. The others share out fetching the next one.
            ahead, pace = at(b, _LOOK_AHEAD * width), width
            if tiles > 1 and unit - tile > start:
                pace = -(-width // tiles)
                ahead = at(b, inputs * width + tile * inputs * width // tiles)
            elif tiles > 1 and unit > start:
                pace = -(-width // (tiles - 1))
                ahead = at(b, inputs * width + (tile - 1) * inputs * width // (tiles - 1))

            _clear(sums, height)
            if groups:
                panel_scales = at(scales, panel * groups * PANEL)
                _scaled_product(height, sums, a, x_stride, b, width, inputs, ahead, pace, panel_scales)
            else:
                _product(height, (sums, PANEL, a, x_stride, b, width, inputs, ahead, pace))
            for i in range(height):
                _finish(
                    at(sums, i * PANEL), at(bias, panel * PANEL), at(out, (row + i) * out_stride), panel, then
                )


@routine
def _clear(sums: Pointer, height: int) -> None:
    for i in range(height):
        store(sums, i * PANEL, splat(0.0, PANEL))


@routine
def _scaled_product(
    height: int, sums: Pointer, a: Pointer, a_stride: int, b: Pointer, width: int,
    inputs: int, ahead: Pointer, pace: int, scales: Pointer,
) -> None:  # fmt: skip
    """Only weights are quantised. Activations stay float32, so no scale is shared between rows."""
    group_sums = at(sums, TILE_ROWS * PANEL)
    for k in range(0, inputs, INT8_GROUP):
        depth = min(INT8_GROUP, inputs - k)
        _clear(group_sums, height)
        left, right = at(a, k), at(b, k * width)
        _product(height, (group_sums, PANEL, left, a_stride, right, width, depth, at(ahead, k * pace), pace))
        _add_scaled(sums, group_sums, height, at(scales, k // INT8_GROUP * PANEL), 0)


@routine
def _lone_row(
    sums: Pointer, a: Pointer, b: Pointer, width: int, inputs: int, scales: Pointer, groups: int
) -> None:
    """One row's sums in _ABREAST panels."""
    _clear(sums, _ABREAST)
    if not groups:
        _row_product(sums, a, b, inputs * width, width, inputs, _LOOK_AHEAD)
        return
    group_sums = at(sums, TILE_ROWS * PANEL)
    for k in range(0, inputs, INT8_GROUP):
        depth = min(INT8_GROUP, inputs - k)
        _clear(group_sums, _ABREAST)
        _row_product(group_sums, at(a, k), at(b, k * width), inputs * width, width, depth, _LOOK_AHEAD)
        _add_scaled(sums, group_sums, _ABREAST, at(scales, k // INT8_GROUP * PANEL), groups * PANEL)


@routine
def _add_scaled(sums: Pointer, group_sums: Pointer, height: int, scales: Pointer, stride: int) -> None:
    for i in range(height):
        scale = load(scales, i * stride, PANEL)
        store(sums, i * PANEL, fma(load(group_sums, i * PANEL, PANEL), scale, load(sums, i * PANEL, PANEL)))


@routine
def _finish(sums: Pointer, bias: Pointer, out: Pointer, panel: int, then: int) -> None:
    if then == Then.SWIGLU:
        gate = load(sums, 0, _HALF) + load(bias, 0, _HALF)
        up = load(sums, _HALF, _HALF) + load(bias, _HALF, _HALF)
        store(out, panel * _HALF, silu(gate) * up)
        return
    result = load(sums, 0, PANEL) + load(bias, 0, PANEL)
    if then == Then.ADD:
        result = result + load(out, panel * PANEL, PANEL)
    elif then == Then.GELU:
        result = gelu(result)
    store(out, panel * PANEL, result)
