"""int16 on Intel's matrix unit, which multiplies only bytes.

Each integer is 256 times its high byte plus its low one, so a product is four products of bytes. Their sums
wrap around, and add up to the very sum of `Int16Matrix`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels import amx
from partywall.engine.kernels.amx import SIDE
from partywall.engine.kernels.compiler import Pointer, at, inlined, intrinsic, part_of, view
from partywall.engine.kernels.dots import INT16_DOT
from partywall.engine.kernels.formats.int16 import Int16Matrix, quantize_row
from partywall.engine.kernels.formats.integer import STARTS, WEIGHTS, rescale_tile
from partywall.engine.kernels.host import PANEL
from partywall.engine.kernels.tile import fetch
from partywall.engine.kernels.vector import Vector, emit_as_integers, emit_shuffle, lanewise, load, store

_BLOCK = 2 * SIDE  # in words: a register's row of low bytes, then one of high bytes
_RUN = 8  # words that a lone row takes between two fetches
_EVEN = 0x00FF00FF  # of a word's bytes


@intrinsic
def _split_bytes(_: Any, block: Any) -> Any:
    def emit(builder: Any, words: Any) -> Any:
        order = [*range(0, 4 * _BLOCK, 2), *range(1, 4 * _BLOCK, 2)]
        return builder.bitcast(emit_shuffle(builder, emit_as_integers(builder, words, 8), order), words.type)

    return lanewise((block,), emit)


@intrinsic
def _dot(_: Any, row: Any, weights: Any, sums: Any) -> Any:
    return lanewise((row, weights, sums), INT16_DOT)


def _quantize(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, width: int, out: Pointer, out_stride: int, depth: int, offset: int,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        target = at(out, row * out_stride)
        quantize_row(target, at(x, row * x_stride), width, depth)
        for k in range(0, depth, _BLOCK):
            store(target, k, _split_bytes(load(target, k, _BLOCK)))


def _multiply_tile(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int,
    ahead: Pointer, pace: int, is_first: int,
) -> None:  # fmt: skip
    lows = view(sums, np.int32)
    middles, highs = at(lows, SIDE * PANEL), at(lows, 2 * SIDE * PANEL)
    strips = PANEL // SIDE
    for strip in range(strips):
        weights = at(panel, WEIGHTS + strip * depth * SIDE)
        amx.zero(0)
        amx.zero(1)
        amx.zero(2)
        for k in range(0, depth, _BLOCK):
            fetch(ahead, pace, depth, (strip * depth + k) // strips, _BLOCK // strips)
            amx.load(4, at(x, k), x_stride)
            amx.stream(7, at(weights, (k + SIDE) * SIDE), SIDE)
            amx.unsigned_by_signed(1, 4, 7)
            amx.stream(6, at(weights, k * SIDE), SIDE)
            amx.unsigned_by_unsigned(0, 4, 6)
            amx.load(5, at(x, k + SIDE), x_stride)
            amx.signed_by_signed(2, 5, 7)
            amx.signed_by_unsigned(1, 5, 6)
        amx.store(0, at(lows, strip * SIDE), PANEL)
        amx.store(2, at(highs, strip * SIDE), PANEL)
        amx.store(1, at(middles, strip * SIDE), PANEL)
    for i in range(0, height * PANEL, PANEL):
        store(lows, i, load(lows, i, PANEL) + (load(middles, i, PANEL) << 8) + (load(highs, i, PANEL) << 16))
    rescale_tile(sums, height, x, x_stride, panel, depth)


@inlined
def _join_bytes(lows: Vector, highs: Vector) -> tuple[Vector, Vector]:
    """Words of int16 again: those of the even inputs, and those of the odd."""
    return (lows & _EVEN) + ((highs & _EVEN) << 8), ((lows >> 8) & _EVEN) + (highs & ~_EVEN)


def _multiply_row(
    sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int, ahead: Pointer, pace: int
) -> None:
    """On the vector unit, since the matrix unit takes as long for one row as for 16."""
    totals = view(sums, np.int32)
    pairs, strips = at(totals, PANEL), PANEL // SIDE
    for k in range(0, depth, _BLOCK):
        even, odd = _join_bytes(load(x, k, SIDE), load(x, k + SIDE, SIDE))
        store(pairs, k, even)
        store(pairs, k + SIDE, odd)
    for strip in range(strips):
        weights = at(panel, WEIGHTS + strip * depth * SIDE)
        evens = odds = load(panel, STARTS, SIDE)  # zeros
        for block in range(0, depth, _BLOCK):
            for run in range(0, SIDE, _RUN):
                fetch(ahead, pace, depth, (strip * depth + block + 2 * run) // strips, 2 * _RUN // strips)
                for i in range(_RUN):
                    k = block + run + i
                    lows, highs = load(weights, k * SIDE, SIDE), load(weights, (k + SIDE) * SIDE, SIDE)
                    even, odd = _join_bytes(lows, highs)
                    evens, odds = _dot(pairs[k], even, evens), _dot(pairs[k + SIDE], odd, odds)
        store(totals, strip * SIDE, evens + odds)
    rescale_tile(sums, 1, x, 0, panel, depth)


class AmxInt16Matrix(Int16Matrix):
    """Weights are [strip of SIDE outputs, word of inputs, output in strip]."""

    tile_rows, uses_amx = SIDE, True
    quantize, multiply_tile, multiply_row = _quantize, _multiply_tile, _multiply_row

    def _weights_field(self) -> Any:
        return "weights", np.int32, (PANEL // SIDE, self.depth, SIDE)

    def _store(self, levels: NDArray[Any], panels: NDArray[Any]) -> NDArray[Any]:
        strips = levels.view(np.int32).reshape(len(panels), -1, SIDE, self.depth)
        panels["weights"] = strips.transpose(0, 1, 3, 2)
        return levels

    def _read(self, panel: NDArray[np.intp], column: NDArray[np.intp]) -> NDArray[np.float32]:
        words = np.ascontiguousarray(self.panels["weights"][panel, column // SIDE, :, column % SIDE])
        pairs = words.view(np.uint8).reshape(len(words), -1, 2, 4 * SIDE).swapaxes(2, 3)
        return pairs.reshape(len(words), -1).view(np.int16).astype(np.float32)
