"""Attention over paged keys and values.

Keys are taken in spans that start at fixed absolute positions, with a running softmax from span to span.
A key that a row can't see weighs exactly 0, so the row's result doesn't depend on how far its
neighbours see. A span is read once for all the query heads, and all the sequences, that share its pages.
"""

import numpy as np

from partywall.engine.kernels.activations import exp
from partywall.engine.kernels.compiler import Pointer, as_floats, at, part_of, prefetch, routine
from partywall.engine.kernels.host import LANES, PANEL, TILE_ROWS
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages, RowLayout
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.tile import tile_product
from partywall.engine.kernels.vector import fma, largest, load, splat, store, total, where_less

MAX_HEAD_DIM = 256
MAX_QUERIES = 144  # the most query heads, over all rows, that a thread holds at once

_SPAN = 128
_SPAN_PAGES = _SPAN // PAGE_TOKENS
_NARROW = max(LANES, PANEL // 2)  # for heads smaller than a panel
_product = tile_product(PANEL)
_narrow_product = tile_product(_NARROW)

# A thread's scratch. A query's state is its running maximum, a vector of sums of weights, and its output.
_KEYS = 0
_VALUES = _KEYS + _SPAN * MAX_HEAD_DIM
_SCORES = _VALUES + _SPAN * MAX_HEAD_DIM
_QUERIES = _SCORES + MAX_QUERIES * _SPAN
_STATES = _QUERIES + MAX_QUERIES * MAX_HEAD_DIM
_PEAK, _WEIGHT, _OUTPUT = 0, LANES, 2 * LANES


def attend(
    program: Program,
    qkv: Rows,
    kv: KVPages,
    layer: int,
    placement: RowLayout,
    out: Rows,
    sliding_window: int | None = None,
) -> None:
    """With a `sliding_window`, a row sees only that many of the latest positions."""
    layout = kv.layout
    group = layout.heads // layout.kv_heads
    if layout.head_dim > MAX_HEAD_DIM or group > MAX_QUERIES:
        raise ValueError("the heads don't fit the attention kernel's scratch")
    program.add(
        _attend,
        *(qkv.padded, qkv.stride, out.padded, out.stride, layout.kv_heads, group, layout.head_dim),
        *(*kv.of_layer(layer), placement.visible, placement.tables, placement.pages, sliding_window or 2**31),
        pieces=layout.kv_heads,
    )


def _attend(
    part: int, parts: int, rows: int, scratch: Pointer,
    qkv: Pointer, qkv_stride: int, out: Pointer, out_stride: int, kv_heads: int, group: int, head_dim: int,
    memory: Pointer, page_stride: int, head_stride: int, padded_dim: int,
    visible: Pointer, tables: Pointer, pages: Pointer, sliding_window: int,
) -> None:  # fmt: skip
    width = -(-head_dim // _NARROW) * _NARROW
    queries, states, state_size = at(scratch, _QUERIES), at(scratch, _STATES), _OUTPUT + width
    scale = np.float32(1 / np.sqrt(head_dim))

    unit, end = part_of(kv_heads * rows, part, parts)
    while unit < end:
        kv_head, first = divmod(unit, rows)
        count = min(end - unit, rows - first, MAX_QUERIES // group)
        unit += count
        head_memory = at(memory, kv_head * head_stride)

        for query in range(count * group):
            source = at(
                qkv, (first + query // group) * qkv_stride + (kv_head * group + query % group) * head_dim
            )
            for i in range(0, head_dim, LANES):
                store(queries, query * width + i, load(source, i, LANES) * scale)
            for i in range(0, state_size, LANES):
                store(states, query * state_size + i, splat(0.0, LANES))
            states[query * state_size + _PEAK] = -np.inf

        furthest = 0
        for row in range(first, first + count):
            furthest = max(furthest, visible[row])
        for span in range(0, furthest, _SPAN):
            row = first
            while row < first + count:
                run, keys = _run_of_rows(row, first + count, span, sliding_window, visible, tables, pages)
                if keys:
                    span_pages = at(pages, tables[row] + span // PAGE_TOKENS)
                    _gather(scratch, head_memory, page_stride, span_pages, keys, head_dim, padded_dim, width)
                    query = (row - first) * group
                    _attend_to_span(
                        scratch, at(queries, query * width), at(states, query * state_size), run * group,
                        keys, head_dim, width, at(visible, row), group, span, sliding_window,
                    )  # fmt: skip
                row += run

        for query in range(count * group):
            state = at(states, query * state_size)
            target = at(
                out, (first + query // group) * out_stride + (kv_head * group + query % group) * head_dim
            )
            inverse = np.float32(1) / total(load(state, _WEIGHT, LANES))
            for i in range(head_dim):
                target[i] = state[_OUTPUT + i] * inverse


@routine
def _run_of_rows(
    first: int, end: int, span: int, sliding_window: int, visible: Pointer, tables: Pointer, pages: Pointer
) -> tuple[int, int]:
    """How many rows from `first` on have the same pages in this span, and how many of its keys they need."""
    keys = 0
    for row in range(first, end):
        if tables[row] != tables[first]:
            if min(visible[first], visible[row]) < span + _SPAN:
                return row - first, keys
            for page in range(span // PAGE_TOKENS, span // PAGE_TOKENS + _SPAN_PAGES):
                if pages[tables[row] + page] != pages[tables[first] + page]:
                    return row - first, keys
        if visible[row] - sliding_window < span + _SPAN:
            keys = max(keys, min(visible[row] - span, _SPAN))
    return end - first, keys


@routine
def _gather(
    scratch: Pointer, memory: Pointer, page_stride: int, pages: Pointer,
    keys: int, head_dim: int, padded_dim: int, width: int,
) -> None:  # fmt: skip
    """Widen a span into scratch: keys in panels of [dimension, key], values as [key, dimension]."""
    for token in range(0, keys, PAGE_TOKENS):
        page = at(memory, pages[token // PAGE_TOKENS] * page_stride)
        following = at(memory, pages[min(token + PAGE_TOKENS, keys - 1) // PAGE_TOKENS] * page_stride)
        scales = as_floats(at(page, 2 * PAGE_TOKENS * padded_dim))
        prefetch(at(following, 2 * PAGE_TOKENS * padded_dim))
        panel = at(scratch, _KEYS + token // PANEL * PANEL * head_dim + token % PANEL)
        key_scales = load(scales, 0, PAGE_TOKENS)
        for i in range(head_dim):
            prefetch(at(following, i * PAGE_TOKENS))
            store(panel, i * PANEL, load(page, i * PAGE_TOKENS, PAGE_TOKENS) * key_scales)
        for slot in range(min(PAGE_TOKENS, keys - token)):
            value, scale = at(scratch, _VALUES + (token + slot) * width), scales[PAGE_TOKENS + slot]
            for i in range(0, padded_dim, LANES):
                offset = (PAGE_TOKENS + slot) * padded_dim + i
                prefetch(at(following, offset))
                store(value, i, load(page, offset, LANES) * scale)


@routine
def _attend_to_span(
    scratch: Pointer, queries: Pointer, states: Pointer, count: int,
    keys: int, head_dim: int, width: int, visible: Pointer, group: int, span: int, sliding_window: int,
) -> None:  # fmt: skip
    """Fold the gathered span into the states of `count` queries."""
    state_size = _OUTPUT + width
    tiles = -(-count // TILE_ROWS)
    for tile in range(tiles):
        first, end = part_of(count, tile, tiles)
        scores = at(scratch, _SCORES + first * _SPAN)
        for key in range(0, keys, PANEL):
            for i in range(end - first):
                store(scores, i * _SPAN + key, splat(0.0, PANEL))
            a, b = at(queries, first * width), at(scratch, _KEYS + key * head_dim)
            _product(end - first, (at(scores, key), _SPAN, a, width, b, PANEL, head_dim, b, 0))

    for query in range(count):
        seen = visible[query // group] - span
        scores = at(scratch, _SCORES + query * _SPAN)
        _weigh(
            scores,
            keys,
            min(max(seen - sliding_window, 0), keys),
            max(seen, 0),
            at(states, query * state_size),
            width,
        )

    for tile in range(tiles):
        first, end = part_of(count, tile, tiles)
        weights = at(scratch, _SCORES + first * _SPAN)
        for i in range(0, width, PANEL):
            output, values = at(states, first * state_size + _OUTPUT + i), at(scratch, _VALUES + i)
            operands = (output, state_size, weights, _SPAN, values, width, keys, values, 0)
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

    peaks = splat(max(state[_PEAK], np.float32(-3e38)), LANES)  # finite, so that no inf - inf arises
    for i in range(0, padded, LANES):
        lanes = load(scores, i, LANES)
        peaks = where_less(peaks, lanes, lanes, peaks)
    peak = largest(peaks)

    shrink = exp(splat(state[_PEAK] - peak, LANES))
    state[_PEAK] = peak
    sums = splat(0.0, LANES)
    for i in range(0, padded, LANES):
        weights = exp(load(scores, i, LANES) - peak)
        store(scores, i, weights)
        sums = sums + weights
    store(state, _WEIGHT, fma(load(state, _WEIGHT, LANES), shrink, sums))
    for i in range(_OUTPUT, _OUTPUT + width, LANES):
        store(state, i, load(state, i, LANES) * shrink)
