"""Attention over paged keys and values.

Keys are taken in spans that start at fixed absolute positions, with a running softmax from span to span.
A key that a row can't see weighs exactly 0, so the row's result doesn't depend on how far its
neighbours see. A span is read once for all the query heads, and all the sequences, that share its pages.
"""

import numpy as np

from partywall.engine.kernels.attention import floats, integers
from partywall.engine.kernels.attention.scratch import (
    MAX_HEAD_DIM,
    MAX_QUERIES,
    NARROW,
    OUTPUT,
    PEAK,
    QUERIES,
    SPAN,
    STATES,
    WEIGHT,
    ZEROS,
)
from partywall.engine.kernels.compiler import Pointer, address_of, at, invoke, part_of, routine, row_blocks
from partywall.engine.kernels.host import LANES, PANEL
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages, RowLayout
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.vector import load, splat, store, total

_SPAN_PAGES = SPAN // PAGE_TOKENS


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
    arithmetic, f32, i32 = integers if layout.is_integer else floats, np.float32, np.int32
    program.add(
        _attend,
        *(qkv.padded, qkv.stride, out.padded, out.stride, layout.kv_heads, group, layout.head_dim),
        *(*kv.of_layer(layer), placement.visible, placement.tables, placement.pages, sliding_window or 2**31),
        address_of(arithmetic.prepare_query, f32, f32, int, int),
        address_of(arithmetic.gather, f32, layout.dtype, int, i32, *[int] * 4),
        address_of(arithmetic.attend_to_span, *[f32] * 3, *[int] * 4, i32, *[int] * 3),
        pieces=layout.kv_heads,
    )


def _attend(
    part: int, parts: int, rows: int, scratch: Pointer,
    qkv: Pointer, qkv_stride: int, out: Pointer, out_stride: int, kv_heads: int, group: int, head_dim: int,
    memory: Pointer, page_stride: int, head_stride: int, padded_dim: int,
    visible: Pointer, tables: Pointer, pages: Pointer, sliding_window: int,
    prepare_query: int, gather: int, attend_to_span: int,
) -> None:  # fmt: skip
    width = -(-head_dim // NARROW) * NARROW
    queries, states, state_size = at(scratch, QUERIES), at(scratch, STATES), OUTPUT + width
    store(scratch, ZEROS, splat(0.0, PANEL))

    # A unit is one row of one head. Units go by block of rows, then by head, then by row.
    block_rows = -(-rows // row_blocks(rows))
    unit, end = part_of(kv_heads * rows, part, parts)
    while unit < end:
        block_start = unit // (kv_heads * block_rows) * block_rows
        height = min(block_rows, rows - block_start)
        kv_head, offset = divmod(unit - kv_heads * block_start, height)
        first, count = block_start + offset, min(end - unit, height - offset, MAX_QUERIES // group)
        unit += count
        head_memory = at(memory, kv_head * head_stride)

        for query in range(count * group):
            source = at(
                qkv, (first + query // group) * qkv_stride + (kv_head * group + query % group) * head_dim
            )
            invoke(prepare_query, (at(queries, query * width), source, head_dim, width))
            for i in range(0, state_size, LANES):
                store(states, query * state_size + i, splat(0.0, LANES))
            states[query * state_size + PEAK] = -np.inf

        furthest = 0
        for row in range(first, first + count):
            furthest = max(furthest, visible[row])
        for span in range(0, furthest, SPAN):
            row = first
            while row < first + count:
                run, keys = _run_of_rows(row, first + count, span, sliding_window, visible, tables, pages)
                if keys:
                    span_pages = at(pages, tables[row] + span // PAGE_TOKENS)
                    invoke(
                        gather,
                        (scratch, head_memory, page_stride, span_pages, keys, head_dim, padded_dim, width),
                    )
                    query = (row - first) * group
                    invoke(attend_to_span, (
                        scratch, at(queries, query * width), at(states, query * state_size), run * group,
                        keys, head_dim, width, at(visible, row), group, span, sliding_window,
                    ))  # fmt: skip
                row += run

        for query in range(count * group):
            state = at(states, query * state_size)
            target = at(
                out, (first + query // group) * out_stride + (kv_head * group + query % group) * head_dim
            )
            inverse = np.float32(1) / total(load(state, WEIGHT, LANES))
            for i in range(head_dim):
                target[i] = state[OUTPUT + i] * inverse


@routine
def _run_of_rows(
    first: int, end: int, span: int, sliding_window: int, visible: Pointer, tables: Pointer, pages: Pointer
) -> tuple[int, int]:
    """How many rows from `first` on have the same pages in this span, and how many of its keys they need."""
    keys = 0
    for row in range(first, end):
        if tables[row] != tables[first]:
            if min(visible[first], visible[row]) < span + SPAN:
                return row - first, keys
            for page in range(span // PAGE_TOKENS, span // PAGE_TOKENS + _SPAN_PAGES):
                if pages[tables[row] + page] != pages[tables[first] + page]:
                    return row - first, keys
        if visible[row] - sliding_window < span + SPAN:
            keys = max(keys, min(visible[row] - span, SPAN))
    return end - first, keys
