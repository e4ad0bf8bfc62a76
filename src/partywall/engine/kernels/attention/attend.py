"""Attention over paged keys and values.

Keys are taken in spans that start at fixed absolute positions, with a running softmax from span to span.
A key that a row can't see weighs exactly 0, so the row's result doesn't depend on how far its
neighbours see. A span is read once for all the query heads, and all the sequences, that share its pages.
"""

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.attention import floats, integers
from partywall.engine.kernels.attention.scratch import (
    BIAS,
    END_KEY,
    FIRST_KEY,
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
from partywall.engine.kernels.compiler import (
    Pointer,
    address_of,
    at,
    inlined,
    invoke,
    part_of,
    routine,
    row_blocks,
    view,
)
from partywall.engine.kernels.host import LANES, PANEL
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages, RowLayout
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.vector import load, splat, store, total

_SPAN_PAGES = SPAN // PAGE_TOKENS
_ANY_DISTANCE = 2**30


def attend(
    program: Program,
    qkv: Rows,
    kv: KVPages,
    layer: int,
    placement: RowLayout,
    out: Rows,
    *,
    reach: int | None = None,
    biases: NDArray[np.float32] | None = None,
) -> None:
    """With a `reach`, a row sees no key that is further from it, on either side.

    `biases` are added to scores. They are [head, the key's distance from -n to n], and no input passes n.
    """
    layout = kv.layout
    group = layout.heads // layout.kv_heads
    if layout.head_dim > MAX_HEAD_DIM or group > MAX_QUERIES:
        raise ValueError("the heads don't fit the attention kernel's scratch")
    table = np.zeros((1, 0), np.float32) if biases is None else np.pad(biases, ((0, 0), (0, SPAN)))
    arithmetic, f32, i32 = integers if layout.is_integer else floats, np.float32, np.int32
    program.add(
        _attend,
        *(qkv.padded, qkv.stride, out.padded, out.stride, layout.kv_heads, group, layout.head_dim),
        *(*kv.of_layer(layer), placement.positions, placement.visible, placement.tables, placement.pages),
        *(_ANY_DISTANCE if reach is None else min(reach, _ANY_DISTANCE), table, table.shape[1]),
        address_of(arithmetic.prepare_query, f32, f32, int, int),
        address_of(arithmetic.gather, f32, layout.dtype, int, i32, *[int] * 4),
        address_of(arithmetic.attend_to_span, *[f32] * 3, *[int] * 5, f32),
        pieces=layout.kv_heads,
    )


def _attend(
    part: int, parts: int, rows: int, scratch: Pointer,
    qkv: Pointer, qkv_stride: int, out: Pointer, out_stride: int, kv_heads: int, group: int, head_dim: int,
    memory: Pointer, page_stride: int, head_stride: int, padded_dim: int,
    positions: Pointer, visible: Pointer, tables: Pointer, pages: Pointer,
    reach: int, biases: Pointer, bias_stride: int,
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
            row, head = first + query // group, kv_head * group + query % group
            source, state = at(qkv, row * qkv_stride + head * head_dim), at(states, query * state_size)
            invoke(prepare_query, (at(queries, query * width), source, head_dim, width))
            for i in range(0, state_size, LANES):
                store(state, i, splat(0.0, LANES))
            state[PEAK], sight = -np.inf, view(state, np.int32)
            sight[FIRST_KEY], sight[END_KEY] = _seen(row, reach, positions, visible)
            sight[BIAS] = (
                head * bias_stride + (bias_stride - SPAN) // 2 - positions[row] if bias_stride else -1
            )

        nearest, furthest = _ANY_DISTANCE, 0
        for row in range(first, first + count):
            first_key, end_key = _seen(row, reach, positions, visible)
            nearest, furthest = min(nearest, first_key), max(furthest, end_key)
        for span in range(nearest - nearest % SPAN, furthest, SPAN):
            row = first
            while row < first + count:
                run, keys = _run_of_rows(row, first + count, span, reach, positions, visible, tables, pages)
                if keys:
                    span_pages = at(pages, tables[row] + span // PAGE_TOKENS)
                    invoke(
                        gather,
                        (scratch, head_memory, page_stride, span_pages, keys, head_dim, padded_dim, width),
                    )
                    query = (row - first) * group
                    invoke(attend_to_span, (
                        scratch, at(queries, query * width), at(states, query * state_size), run * group,
                        keys, head_dim, width, span, biases,
                    ))  # fmt: skip
                row += run

        for query in range(count * group):
            state = at(states, query * state_size)
            target = at(
                out, (first + query // group) * out_stride + (kv_head * group + query % group) * head_dim
            )
            inverse, sight = np.float32(1) / total(load(state, WEIGHT, LANES)), view(state, np.int32)
            # A ColBERT query's expansion may be out of the reach of its text.
            if sight[FIRST_KEY] >= sight[END_KEY]:
                inverse = np.float32(0)
            for i in range(head_dim):
                target[i] = state[OUTPUT + i] * inverse


@inlined
def _seen(row: int, reach: int, positions: Pointer, visible: Pointer) -> tuple[int, int]:
    """The first key that a row sees, and the one after its last."""
    return max(positions[row] - reach, 0), min(positions[row] + reach + 1, visible[row])


@routine
def _run_of_rows(
    first: int, end: int, span: int,
    reach: int, positions: Pointer, visible: Pointer, tables: Pointer, pages: Pointer,
) -> tuple[int, int]:  # fmt: skip
    """How many rows from `first` on can take this span together, and how many of its keys they need.

    They have the same pages in it, and either all of them see some of it or none does.
    """
    keys = 0
    for row in range(first, end):
        if tables[row] != tables[first]:
            if min(visible[first], visible[row]) < span + SPAN:
                return row - first, keys
            for page in range(span // PAGE_TOKENS, span // PAGE_TOKENS + _SPAN_PAGES):
                if pages[tables[row] + page] != pages[tables[first] + page]:
                    return row - first, keys
        first_key, end_key = _seen(row, reach, positions, visible)
        needed = min(end_key - span, SPAN) if first_key < span + SPAN and end_key > span else 0
        if row > first and (needed > 0) != (keys > 0):
            return row - first, keys
        keys = max(keys, needed)
    return end - first, keys
