"""4-bit weights, which expand to int8's and are multiplied as those are.

Each group of 32 weights picks 16 evenly spaced levels out of int8's, by a `low` and a `step`. Both are
integers, so a result is still one exact sum.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, at_byte, inlined, intrinsic, routine, run_now, view
from partywall.engine.kernels.dots import INT8_DOT
from partywall.engine.kernels.formats.int8 import INT8_MAX, Int8Matrix, multiply_bytes
from partywall.engine.kernels.formats.integer import STARTS, WEIGHTS, rescale_row
from partywall.engine.kernels.host import PANEL
from partywall.engine.kernels.matrix import ABREAST, MAX_TILE_ROWS, Matrix
from partywall.engine.kernels.tile import fetch
from partywall.engine.kernels.vector import (
    Vector,
    VectorType,
    emit_as_integers,
    emit_read,
    emit_shuffle,
    fma,
    lanewise,
    largest,
    load,
    repeat,
    store,
    total,
    where_less,
)

_GROUP = 32
_TOP = 15  # the highest nibble
_ROUNDER = 1.5 * 2**23  # adding this and taking it away rounds a float

# A group of a panel: a step and a low for each output, then its words. A byte's nibbles are 4 inputs apart.
_GROUP_WORDS = _GROUP // 4  # once expanded
_NIBBLES = PANEL // 2
_GROUP_SIZE = _NIBBLES + _GROUP_WORDS // 2 * PANEL


def _choose_levels(levels: Pointer, groups: int, nibbles: Pointer, ranges: Pointer) -> None:
    """Move each group of `levels` to the 16 that fit it best. A few are tried, since clipping can pay."""
    for group in range(groups):
        wanted = load(levels, group * _GROUP, _GROUP)
        least, most = -largest(0.0 - wanted), largest(wanted)
        widest = np.ceil((most - least) / _TOP)
        best = np.inf, 0.0, 0.0
        for narrowing in range(3):
            step = min(max(widest - narrowing, 1.0), 2 * INT8_MAX // _TOP)
            low = (least + most - _TOP * step) / 2
            for _ in range(2):
                low = min(max(np.rint(low), -INT8_MAX), INT8_MAX - _TOP * step)
                errors = wanted - fma(_nearest(wanted, step, low), step, low)
                squares = np.float64(total(errors * errors))
                if squares < best[0]:
                    best = squares, step, low
                low += total(errors) / _GROUP
        _, step, low = best
        store(nibbles, group * _GROUP, _nearest(wanted, step, low))
        store(levels, group * _GROUP, fma(_nearest(wanted, step, low), step, low))
        ranges[2 * group], ranges[2 * group + 1] = step, low


@inlined
def _nearest(wanted: Vector, step: float, low: float) -> Vector:
    nibbles = fma(wanted - low, 1 / step, _ROUNDER) - _ROUNDER
    return where_less(nibbles, 0.0, 0.0, where_less(nibbles, _TOP, nibbles, _TOP))


@intrinsic
def _load_ranges(_: Any, group: Any) -> Any:
    """Each output's step in both halves of a word, and its low in all four bytes."""
    pair = types.UniTuple(VectorType(PANEL, types.int32), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(ir.IntType(32), PANEL)
        both = builder.zext(emit_read(builder, args[0], ir.IntType(16), PANEL), words)
        parts, zeros = emit_as_integers(builder, both, 8), 2
        steps = [4 * output + byte for output in range(PANEL) for byte in (0, zeros, 0, zeros)]
        lows = [4 * output + 1 for output in range(PANEL) for _ in range(4)]
        spread = [builder.bitcast(emit_shuffle(builder, parts, lanes), words) for lanes in (steps, lows)]
        return context.make_tuple(builder, pair, spread)

    return pair(group), emit


@intrinsic
def _expand(_: Any, words: Any, steps: Any, lows: Any) -> Any:
    """The low nibble of each byte, times its step, plus its low."""

    def emit(builder: Any, words: Any, steps: Any, lows: Any) -> Any:
        nibbles = builder.and_(words, repeat(words.type.element, 0x0F0F0F0F, PANEL))
        # No product passes 255, so two bytes can share one multiplication.
        products = builder.mul(*(emit_as_integers(builder, lanes, 16) for lanes in (nibbles, steps)))
        levels = builder.add(*(emit_as_integers(builder, lanes, 8) for lanes in (products, lows)))
        return builder.bitcast(levels, words.type)

    return lanewise((words, steps, lows), emit)


@intrinsic
def _dot(_: Any, row: Any, weights: Any, sums: Any) -> Any:
    return lanewise((row, weights, sums), INT8_DOT)


@routine
def _expand_panel(out: Pointer, panel: Pointer, depth: int, ahead: Pointer, pace: int) -> None:
    for k in range(0, depth, _GROUP_WORDS):
        group = at(panel, WEIGHTS + k // _GROUP_WORDS * _GROUP_SIZE)
        fetch(ahead, pace, depth, k, _GROUP_WORDS)
        steps, lows = _load_ranges(group)
        for i in range(0, _GROUP_WORDS, 2):
            words = load(group, _NIBBLES + i // 2 * PANEL, PANEL)
            store(out, (k + i) * PANEL, _expand(words, steps, lows))
            store(out, (k + i + 1) * PANEL, _expand(words >> 4, steps, lows))


def _multiply_tile(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int,
    ahead: Pointer, pace: int, is_first: int,
) -> None:  # fmt: skip
    expanded = view(at(sums, MAX_TILE_ROWS * PANEL), np.int32)
    if is_first:
        _expand_panel(expanded, panel, depth, ahead, pace)
        pace = 0
    multiply_bytes(sums, height, x, x_stride, panel, expanded, depth, ahead, pace)


def _multiply_row(
    sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int, ahead: Pointer, pace: int
) -> None:
    for index in range(ABREAST):
        current = at_byte(panel, index * panel_bytes)
        lanes = load(current, STARTS, PANEL)
        for k in range(0, depth, _GROUP_WORDS):
            group = at(current, WEIGHTS + k // _GROUP_WORDS * _GROUP_SIZE)
            fetch(ahead, pace, ABREAST * depth, index * depth + k, _GROUP_WORDS)
            steps, lows = _load_ranges(group)
            for i in range(0, _GROUP_WORDS, 2):
                words = load(group, _NIBBLES + i // 2 * PANEL, PANEL)
                lanes = _dot(x[k + i], _expand(words, steps, lows), lanes)
                lanes = _dot(x[k + i + 1], _expand(words >> 4, steps, lows), lanes)
        store(view(sums, np.int32), index * PANEL, lanes)
    rescale_row(sums, x, panel, panel_bytes, depth)


class Int4Matrix(Int8Matrix):
    bits = 4.5
    multiply_tile, multiply_row = _multiply_tile, _multiply_row

    @classmethod
    def for_vocabulary(cls) -> type[Matrix]:
        """An error there goes straight into the logits."""
        return Int8Matrix

    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        raise TypeError("embeddings are never stored in 4 bits")

    def _weights_field(self) -> Any:
        return "weights", np.int32, (self.depth // _GROUP_WORDS, _GROUP_SIZE)

    def _store(self, levels: NDArray[Any], panels: NDArray[Any]) -> NDArray[Any]:
        count, groups = len(panels), self.depth // _GROUP_WORDS
        nibbles, ranges = np.empty_like(levels), np.empty((count, PANEL, groups, 2), np.int8)
        run_now(_choose_levels, levels, levels.size // _GROUP, nibbles, ranges)
        words = nibbles.view(np.int32)
        packed = (words[..., ::2] | words[..., 1::2] << 4).transpose(0, 2, 1)
        panels["weights"][..., _NIBBLES:] = packed.reshape(count, groups, -1)
        panels["weights"][..., :_NIBBLES].view(np.int16)[:] = ranges.view(np.int16)[..., 0].transpose(0, 2, 1)
        return levels
