"""One span of attention in int16, straight from the pages' integers.

Queries and keys are scaled as int16's rows are, so no score overflows. A query's weights are scaled to add up
to INT16_MAX in each span, so no output does.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from partywall.engine.kernels.activations import rough_exp2
from partywall.engine.kernels.attention.scratch import (
    BIAS,
    END_KEY,
    FIRST_KEY,
    KEYS,
    MAX_HEAD_DIM,
    NARROW,
    OUTPUT,
    PEAK,
    SCORES,
    SPAN,
    VALUES,
    WEIGHT,
    ZEROS,
)
from partywall.engine.kernels.compiler import Pointer, at, inlined, intrinsic, part_of, prefetch, view
from partywall.engine.kernels.dots import INT16_DOT
from partywall.engine.kernels.host import LANES, PANEL
from partywall.engine.kernels.paged import PAGE_TOKENS
from partywall.engine.kernels.rounding import INT16_MAX, SMALLEST_PEAK, int16_scale
from partywall.engine.kernels.tile import CACHE_LINE, tile_product
from partywall.engine.kernels.vector import (
    VectorType,
    emit_read,
    emit_shuffle,
    fma,
    keep_first,
    largest,
    load,
    splat,
    store,
    to_floats,
    total,
)

_LOG2_E = np.float32(np.log2(np.e))
_TILE_ROWS = INT16_DOT.tile_rows
_product = tile_product(PANEL, INT16_DOT)
_narrow_product = tile_product(NARROW, INT16_DOT)

# Words take half the room of floats, and these go in the other half.
_KEY_SCALES = KEYS + SPAN * MAX_HEAD_DIM // 2
_VALUE_SCALES = _KEY_SCALES + SPAN
_SHRINKS = _VALUE_SCALES + SPAN
_WEIGHT_SCALES = _SHRINKS + _TILE_ROWS
_SUMS = VALUES + SPAN * MAX_HEAD_DIM // 2


@intrinsic
def _pair_up(_: Any, first: Any, second: Any) -> Any:
    """Words that each hold an int16 from either place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (emit_read(builder, pointer, ir.IntType(16), LANES) for pointer in args)
        pairs = emit_shuffle(builder, low, (lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)), high)
        return builder.bitcast(pairs, ir.VectorType(ir.IntType(32), LANES))

    return VectorType(LANES, types.int32)(first, second), emit


def prepare_query(out: Pointer, query: Pointer, head_dim: int, width: int) -> None:
    """Its integers, and last of all a scale that turns a score into a power of two."""
    scale = int16_scale(query, head_dim)
    inverse = np.float32(1) / scale
    for i in range(0, head_dim, LANES):
        store(view(out, np.int16), i, keep_first(load(query, i, LANES), head_dim - i, 0.0) * inverse)
    out[width - 1] = scale * _LOG2_E / np.sqrt(np.float32(head_dim))


def gather(
    scratch: Pointer, memory: Pointer, page_stride: int, pages: Pointer,
    keys: int, head_dim: int, padded_dim: int, width: int,
) -> None:  # fmt: skip
    """Copy a span into scratch: keys in panels of [dimension pair, key], values as [key pair, dimension]."""
    words, depth = view(scratch, np.int32), -(-head_dim // 2)
    for offset in range(0, 2 * PAGE_TOKENS * (padded_dim + 2), CACHE_LINE // 2):
        for index in range(-(-keys // PAGE_TOKENS)):  # side by side, pages come sooner than one by one
            prefetch(at(memory, pages[index] * page_stride + offset))

    store(scratch, _VALUE_SCALES, splat(0.0, SPAN))
    for token in range(0, keys, PAGE_TOKENS):
        page = at(memory, pages[token // PAGE_TOKENS] * page_stride)
        scales = view(at(page, 2 * PAGE_TOKENS * padded_dim), np.float32)
        store(scratch, _KEY_SCALES + token, load(scales, 0, PAGE_TOKENS))
        value_scales = keep_first(load(scales, PAGE_TOKENS, PAGE_TOKENS), keys - token, 0.0)
        store(scratch, _VALUE_SCALES + token, value_scales)

        panel = at(words, KEYS + token // PANEL * PANEL * depth + token % PANEL)
        for i in range(depth):
            offset = 2 * i * PAGE_TOKENS
            store(panel, i * PANEL, _pair_up(at(page, offset), at(page, offset + PAGE_TOKENS)))
        for slot in range(0, min(PAGE_TOKENS, keys - token), 2):
            pair = at(words, VALUES + (token + slot) // 2 * width)
            for i in range(0, padded_dim, LANES):
                offset = (PAGE_TOKENS + slot) * padded_dim
                store(pair, i, _pair_up(at(page, offset + i), at(page, offset + padded_dim + i)))


def attend_to_span(
    scratch: Pointer, queries: Pointer, states: Pointer, count: int,
    keys: int, head_dim: int, width: int, span: int, biases: Pointer,
) -> None:  # fmt: skip
    """Fold the gathered span into the states of `count` queries."""
    words, state_size, depth = view(scratch, np.int32), OUTPUT + width, -(-head_dim // 2)
    zeros, scores, sums = at(words, ZEROS), at(words, SCORES), at(words, _SUMS)
    tiles = -(-count // _TILE_ROWS)
    for tile in range(tiles):
        first, end = part_of(count, tile, tiles)
        height, a = end - first, view(at(queries, first * width), np.int32)
        for key in range(0, keys, PANEL):
            b = at(words, KEYS + key * depth)
            _product(height, (at(scores, key), SPAN, zeros, 0, a, width, b, PANEL, depth, b, 0))

        for i in range(height):
            query = first + i
            scratch[_SHRINKS + i], scratch[_WEIGHT_SCALES + i] = _weigh(
                scratch, at(scratch, SCORES + i * SPAN), queries[(query + 1) * width - 1],
                span, biases, at(states, query * state_size),
            )  # fmt: skip

        for column in range(0, width, PANEL):
            b = at(words, VALUES + column)
            operands = (at(sums, column), width, zeros, 0, scores, SPAN, b, width, -(-keys // 2), b, 0)
            if width - column >= PANEL:
                _product(height, operands)
            else:
                _narrow_product(height, operands)
        for i in range(height):
            output = at(states, (first + i) * state_size + OUTPUT)
            shrink, scale = scratch[_SHRINKS + i], scratch[_WEIGHT_SCALES + i]
            for column in range(0, width, LANES):
                added = to_floats(load(sums, i * width + column, LANES))
                store(output, column, fma(added, scale, load(output, column, LANES) * shrink))


@inlined
def _weigh(
    scratch: Pointer, scores: Pointer, scale: float, span: int, biases: Pointer, state: Pointer
) -> tuple[Any, Any]:
    """Turn a query's scores into integer weights, 0 for the keys that it doesn't see.

    Returns what its output so far must be multiplied by, and the weights' scale.
    """
    lanes = to_floats(load(view(scores, np.int32), 0, SPAN)) * load(scratch, _KEY_SCALES, SPAN) * scale
    sight = view(state, np.int32)
    first, end = sight[FIRST_KEY] - span, sight[END_KEY] - span
    if sight[BIAS] >= 0:
        lanes = fma(load(biases, sight[BIAS] + span, SPAN), _LOG2_E, lanes)
    if end < SPAN:
        lanes = keep_first(lanes, end, -np.inf)
    if first > 0:
        lanes = keep_first(splat(-np.inf, SPAN), first, lanes)
    peak = max(largest(lanes), state[PEAK], np.float32(-3e38))  # finite, so that no inf - inf arises
    shrink, weights = largest(rough_exp2(splat(state[PEAK] - peak, 1))), rough_exp2(lanes - peak)
    state[PEAK], state[WEIGHT] = peak, state[WEIGHT] * shrink + total(weights)

    scaled = weights * load(scratch, _VALUE_SCALES, SPAN)
    whole = total(scaled) + np.float32(SMALLEST_PEAK)
    store(view(scores, np.int16), 0, scaled * (np.float32(INT16_MAX) / whole))
    return shrink, whole * np.float32(1 / INT16_MAX)
