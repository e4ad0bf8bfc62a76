"""Linear layers in any weight format, with what follows them fused in."""

from enum import IntEnum

import numpy as np

from partywall.engine.kernels import amx
from partywall.engine.kernels.activations import gelu, rough_gelu, silu, tanh_gelu
from partywall.engine.kernels.compiler import (
    Pointer,
    address_of,
    at,
    inlined,
    invoke,
    part_of,
    prefetch,
    row_blocks,
)
from partywall.engine.kernels.host import HAS_AMX, LANES, PANEL
from partywall.engine.kernels.matrix import ABREAST, HALF_PANEL, Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.tile import STREAMS
from partywall.engine.kernels.vector import load, store


class Then(IntEnum):
    STORE = 0
    ADD = 1  # to what `out` holds: a residual connection
    GELU = 2
    ROUGH_GELU = 3

    # The rest are gated: the matrix is made with `interleave`, and the output is half as wide.
    SWIGLU = 4
    GEGLU = 5
    TANH_GEGLU = 6


def linear(program: Program, x: Rows, matrix: Matrix, out: Rows, then: Then = Then.STORE) -> None:
    panels = matrix.panels
    written = len(panels) * (HALF_PANEL if then >= Then.SWIGLU else PANEL)
    if matrix.inputs != x.width or not out.width <= written <= out.stride:
        raise ValueError("the matrix doesn't fit its buffers")
    operand, kind = matrix.operand(program, x), type(matrix)
    left, right = operand.dtype, panels["weights"].dtype
    program.add(
        _linear,
        *(operand.view(np.float32), operand.shape[1], out.padded, out.stride, then),
        *(panels.view(np.uint8), len(panels), panels.itemsize, matrix.depth, matrix.tile_rows),
        matrix.uses_amx,
        address_of(kind.multiply_tile, np.float32, int, left, int, right, int, np.uint8, int, int),
        address_of(kind.multiply_row, np.float32, left, right, int, int, np.uint8, int),
        pieces=len(panels),
        panels=panels,
    )


def _linear(
    part: int, parts: int, rows: int, sums: Pointer,
    x: Pointer, x_stride: int, out: Pointer, out_stride: int, then: int,
    weights: Pointer, panels: int, panel_bytes: int, depth: int, tile_rows: int,
    uses_amx: int, multiply_tile: int, multiply_row: int,
) -> None:  # fmt: skip
    if HAS_AMX and uses_amx:
        amx.configure()

    # A unit is one tile of one panel. Units go by block of rows, then by panel, then by tile.
    blocks = row_blocks(rows)
    tiles = -(-rows // (blocks * tile_rows))  # in each block
    start, end = part_of(blocks * panels * tiles, part, parts)
    written = HALF_PANEL if then >= Then.SWIGLU else PANEL  # by each panel
    pace = panel_bytes // (STREAMS * depth)

    while rows == 1 and end - start >= ABREAST:
        b = at(weights, start * panel_bytes)
        ahead = at(b, ABREAST * panel_bytes)
        invoke(multiply_row, (sums, x, b, panel_bytes, depth, ahead, pace if end - start > ABREAST else 0))
        for i in range(ABREAST):
            _finish(at(sums, i * PANEL), at(out, (start + i) * written), then)
        start += ABREAST

    for unit in range(start, end):
        passed, tile = divmod(unit, tiles)
        block, panel = divmod(passed, panels)
        row, row_end = part_of(rows, block * tiles + tile, blocks * tiles)
        height, target = row_end - row, at(out, row * out_stride + panel * written)
        a, b = at(x, row * x_stride), at(weights, panel * panel_bytes)

        # A panel's tiles share out fetching the next one.
        ahead = at(b, panel_bytes + tile * panel_bytes // tiles)
        tile_pace = 0 if tiles == 1 and unit + 1 == end else -(-pace // tiles)
        for i in range(height):
            for column in range(0, written, LANES):
                prefetch(at(target, i * out_stride + column))  # another core may hold it

        is_first = tile == 0 or unit == start
        invoke(multiply_tile, (sums, height, a, x_stride, b, depth, ahead, tile_pace, is_first))
        for i in range(height):
            _finish(at(sums, i * PANEL), at(target, i * out_stride), then)


@inlined
def _finish(sums: Pointer, out: Pointer, then: int) -> None:
    if then >= Then.SWIGLU:
        gate = load(sums, 0, HALF_PANEL)
        if then == Then.SWIGLU:
            gate = silu(gate)
        elif then == Then.GEGLU:
            gate = gelu(gate)
        else:
            gate = tanh_gelu(gate)
        store(out, 0, gate * load(sums, HALF_PANEL, HALF_PANEL))
        return
    result = load(sums, 0, PANEL)
    if then == Then.ADD:
        result = result + load(out, 0, PANEL)
    elif then == Then.GELU:
        result = gelu(result)
    elif then == Then.ROUGH_GELU:
        result = rough_gelu(result)
    store(out, 0, result)
