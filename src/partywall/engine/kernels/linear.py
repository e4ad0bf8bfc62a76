"""Linear layers, with what follows them fused in."""

from enum import IntEnum

from partywall.engine.kernels.activations import gelu, silu
from partywall.engine.kernels.compiler import Pointer, at, inlined, part_of, prefetch, routine
from partywall.engine.kernels.host import PANEL, TILE_ROWS
from partywall.engine.kernels.matrix import INT8_GROUP, Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.tile import row_product, tile_product
from partywall.engine.kernels.vector import fma, load, splat, store

_ROW_BLOCK = 44 * TILE_ROWS  # rows that stay in the cache while the panels pass by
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
    # A unit is one tile of one panel. Units go by block of rows, then by panel, then by tile.
    blocks = -(-rows // _ROW_BLOCK)
    tiles = -(-rows // (blocks * TILE_ROWS))  # in each block
    start, end = part_of(blocks * panels * tiles, part, parts)
    written = _HALF if then == Then.SWIGLU else PANEL  # by each panel

    while rows == 1 and end - start >= _ABREAST:
        b, panel_scales = at(weights, start * inputs * width), at(scales, start * groups * PANEL)
        _start_at(sums, _ABREAST, at(bias, start * PANEL), PANEL)
        _lone_row(sums, x, b, width, inputs, panel_scales, groups)
        for i in range(_ABREAST):
            _finish(at(sums, i * PANEL), at(out, (start + i) * written), then)
        start += _ABREAST

    for unit in range(start, end):
        passed, tile = divmod(unit, tiles)
        block, panel = divmod(passed, panels)
        row, row_end = part_of(rows, block * tiles + tile, blocks * tiles)
        height, target = row_end - row, at(out, row * out_stride + panel * written)
        a, b = at(x, row * x_stride), at(weights, panel * inputs * width)

        # A panel's first tile reads it from memory. The others share out fetching the next one.
        ahead, pace = at(b, _LOOK_AHEAD * width), width
        if tiles > 1 and unit - tile > start:
            pace = -(-width // tiles)
            ahead = at(b, inputs * width + tile * inputs * width // tiles)
        elif tiles > 1 and unit > start:
            pace = -(-width // (tiles - 1))
            ahead = at(b, inputs * width + (tile - 1) * inputs * width // (tiles - 1))
        for i in range(height):
            prefetch(at(target, i * out_stride))  # another core may hold it

        _start_at(sums, height, at(bias, panel * PANEL), 0)
        if groups:
            panel_scales = at(scales, panel * groups * PANEL)
            _scaled_product(height, sums, a, x_stride, b, width, inputs, ahead, pace, panel_scales)
        else:
            _product(height, (sums, PANEL, a, x_stride, b, width, inputs, ahead, pace))
        for i in range(height):
            _finish(at(sums, i * PANEL), at(target, i * out_stride), then)


@routine
def _start_at(sums: Pointer, height: int, bias: Pointer, stride: int) -> None:
    for i in range(height):
        store(sums, i * PANEL, load(bias, i * stride, PANEL))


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
    """Adds to one row's sums in _ABREAST panels."""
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


@inlined
def _finish(sums: Pointer, out: Pointer, then: int) -> None:
    if then == Then.SWIGLU:
        store(out, 0, silu(load(sums, 0, _HALF)) * load(sums, _HALF, _HALF))
        return
    result = load(sums, 0, PANEL)
    if then == Then.ADD:
        result = result + load(out, 0, PANEL)
    elif then == Then.GELU:
        result = gelu(result)
    store(out, 0, result)
