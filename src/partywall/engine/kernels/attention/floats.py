"""One span of attention in float32."""

import numpy as np

from partywall.engine.kernels.activations import exp
from partywall.engine.kernels.attention.scratch import (
    BIAS,
    END_KEY,
    FIRST_KEY,
    KEYS,
    NARROW,
    OUTPUT,
    PEAK,
    SCORES,
    SPAN,
    VALUES,
    WEIGHT,
    ZEROS,
)
from partywall.engine.kernels.compiler import Pointer, at, part_of, prefetch, routine, view
from partywall.engine.kernels.host import LANES, PANEL, TILE_ROWS
from partywall.engine.kernels.paged import PAGE_TOKENS
from partywall.engine.kernels.tile import tile_product
from partywall.engine.kernels.vector import fma, largest, load, splat, store, where_less

_product = tile_product(PANEL)
_narrow_product = tile_product(NARROW)


def prepare_query(out: Pointer, query: Pointer, head_dim: int, width: int) -> None:
    scale = np.float32(1 / np.sqrt(head_dim))
    for i in range(0, head_dim, LANES):
        store(out, i, load(query, i, LANES) * scale)


def gather(
    scratch: Pointer, memory: Pointer, page_stride: int, pages: Pointer,
    keys: int, head_dim: int, padded_dim: int, width: int,
) -> None:  # fmt: skip
    """Widen a span into scratch: keys in panels of [dimension, key], values as [key, dimension]."""
    for token in range(0, keys, PAGE_TOKENS):
        page = at(memory, pages[token // PAGE_TOKENS] * page_stride)
        following = at(memory, pages[min(token + PAGE_TOKENS, keys - 1) // PAGE_TOKENS] * page_stride)
        scales = view(at(page, 2 * PAGE_TOKENS * padded_dim), np.float32)
        prefetch(at(following, 2 * PAGE_TOKENS * padded_dim))
        panel = at(scratch, KEYS + token // PANEL * PANEL * head_dim + token % PANEL)
        key_scales = load(scales, 0, PAGE_TOKENS)
        for i in range(head_dim):
            prefetch(at(following, i * PAGE_TOKENS))
            store(panel, i * PANEL, load(page, i * PAGE_TOKENS, PAGE_TOKENS) * key_scales)
        for slot in range(min(PAGE_TOKENS, keys - token)):
            value, scale = at(scratch, VALUES + (token + slot) * width), scales[PAGE_TOKENS + slot]
            for i in range(0, padded_dim, LANES):
                offset = (PAGE_TOKENS + slot) * padded_dim + i
                prefetch(at(following, offset))
                store(value, i, load(page, offset, LANES) * scale)


def attend_to_span(
    scratch: Pointer, queries: Pointer, states: Pointer, count: int,
    keys: int, head_dim: int, width: int, span: int, biases: Pointer,
) -> None:  # fmt: skip
    """Fold the gathered span into the states of `count` queries."""
    state_size = OUTPUT + width
    tiles = -(-count // TILE_ROWS)
    zeros = at(scratch, ZEROS)
    for tile in range(tiles):
        first, end = part_of(count, tile, tiles)
        scores = at(scratch, SCORES + first * SPAN)
        for key in range(0, keys, PANEL):
            a, b = at(queries, first * width), at(scratch, KEYS + key * head_dim)
            _product(end - first, (at(scores, key), SPAN, zeros, 0, a, width, b, PANEL, head_dim, b, 0))

    for query in range(count):
        scores, state = at(scratch, SCORES + query * SPAN), at(states, query * state_size)
        sight = view(state, np.int32)
        if sight[BIAS] >= 0:
            store(scores, 0, load(scores, 0, SPAN) + load(biases, sight[BIAS] + span, SPAN))
        first, end = min(max(sight[FIRST_KEY] - span, 0), keys), max(sight[END_KEY] - span, 0)
        _weigh(scores, keys, first, end, state, width)

    for tile in range(tiles):
        first, end = part_of(count, tile, tiles)
        weights = at(scratch, SCORES + first * SPAN)
        for i in range(0, width, PANEL):
            output, values = at(states, first * state_size + OUTPUT + i), at(scratch, VALUES + i)
            operands = (output, state_size, output, state_size, weights, SPAN, values, width, keys, values, 0)
            if width - i >= PANEL:
                _product(end - first, operands)
            else:
                _narrow_product(end - first, operands)


@routine
def _weigh(scores: Pointer, keys: int, first: int, end: int, state: Pointer, width: int) -> None:
    """Turn a query's scores into weights, 0 outside `first` to `end`, and rescale its state to match."""
    padded = -(-keys // LANES) * LANES
    for i in range(first):
        scores[i] = -np.inf
    for i in range(min(end, keys), padded):
        scores[i] = -np.inf

    peaks = splat(max(state[PEAK], np.float32(-3e38)), LANES)  # finite, so that no inf - inf arises
    for i in range(0, padded, LANES):
        lanes = load(scores, i, LANES)
        peaks = where_less(peaks, lanes, lanes, peaks)
    peak = largest(peaks)

    shrink = exp(splat(state[PEAK] - peak, LANES))
    state[PEAK] = peak
    sums = splat(0.0, LANES)
    for i in range(0, padded, LANES):
        weights = exp(load(scores, i, LANES) - peak)
        store(scores, i, weights)
        sums = sums + weights
    store(state, WEIGHT, fma(load(state, WEIGHT, LANES), shrink, sums))
    for i in range(OUTPUT, OUTPUT + width, LANES):
        store(state, i, load(state, i, LANES) * shrink)
