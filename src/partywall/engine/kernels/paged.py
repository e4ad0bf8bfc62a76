"""Keys and values in pages: their layout, where each row of a batch belongs, and writing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, share
from partywall.engine.kernels.host import HAS_FLOAT16, LANES, round_up
from partywall.engine.kernels.memory import Rows, aligned_zeros
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.vector import load, store

PAGE_TOKENS = LANES


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int  # of queries
    kv_heads: int
    head_dim: int
    dtype: str = "float32"

    @property
    def stored_as(self) -> np.dtype[Any]:
        return np.dtype(np.float16 if self.dtype == "float16" and HAS_FLOAT16 else np.float32)

    @property
    def page_shape(self) -> tuple[int, ...]:
        """For each layer and head: keys as [dimension, token], then values as [token, dimension]."""
        return self.layers, self.kv_heads, 2, PAGE_TOKENS * round_up(self.head_dim, LANES)

    @property
    def token_bytes(self) -> int:
        return prod(self.page_shape) * self.stored_as.itemsize // PAGE_TOKENS


class KVPages:
    def __init__(self, layout: KVLayout, count: int) -> None:
        self.layout = layout
        self.memory = aligned_zeros((count, *layout.page_shape), layout.stored_as)

    def zero(self, page: int) -> None:
        self.memory[page].view(np.uint8).fill(0)

    def of_layer(self, layer: int) -> tuple[NDArray[Any], int, int]:
        """A kernel's view: the layer's part of page 0, the stride between pages, and the padded head size."""
        memory = self.memory.view(np.uint16) if self.memory.dtype == np.float16 else self.memory
        return memory[0, layer], prod(self.layout.page_shape), round_up(self.layout.head_dim, LANES)


class Placement:
    """For each row of a batch: its position, its sequence's pages, and the positions that it attends to."""

    def __init__(self, max_rows: int, max_pages: int) -> None:
        self.positions = np.zeros(max_rows, np.int32)
        self.visible = np.zeros(max_rows, np.int32)  # a row sees the positions below this
        self.tables = np.zeros(max_rows, np.int32)  # where its sequence starts in `pages`
        self.pages = np.zeros(max_pages, np.int32)
        self._counting = np.arange(max_rows + 1, dtype=np.int32)
        self.rows = self._pages_used = 0

    def clear(self) -> None:
        self.rows = self._pages_used = 0

    def add(self, start: int, count: int, pages: Sequence[int], visible: int | None = None) -> None:
        """Append `count` rows of one sequence. Each sees up to itself, unless `visible` is given."""
        # The kernels check no bounds, so this is the last place to stop a stray write.
        if (
            self.rows + count > len(self.positions)
            or max(start + count, visible or 0) > len(pages) * PAGE_TOKENS
        ):
            raise ValueError("the rows don't fit the batch or their pages")
        rows = slice(self.rows, self.rows + count)
        self.positions[rows] = self._counting[:count] + start
        self.visible[rows] = self.positions[rows] + 1 if visible is None else visible
        self.tables[rows] = self._pages_used
        self.pages[self._pages_used : self._pages_used + len(pages)] = pages
        self.rows += count
        self._pages_used += len(pages)


def write_kv(program: Program, qkv: Rows, kv: KVPages, layer: int, placement: Placement) -> None:
    """Copy each row's keys and values, which follow its queries, into its page."""
    layout = kv.layout
    program.add(
        _write_kv,
        *(qkv.padded[:, layout.heads * layout.head_dim :], qkv.stride, layout.kv_heads, layout.head_dim),
        *(*kv.of_layer(layer), placement.positions, placement.tables, placement.pages),
    )


def _write_kv(
    part: int, parts: int, rows: int, scratch: Pointer,
    source: Pointer, stride: int, kv_heads: int, head_dim: int,
    memory: Pointer, page_stride: int, padded_dim: int, positions: Pointer, tables: Pointer, pages: Pointer,
) -> None:  # fmt: skip
    whole = head_dim - head_dim % LANES
    first, end = share(rows, part, parts)
    for row in range(first, end):
        index, slot = divmod(positions[row], PAGE_TOKENS)
        page = at(memory, pages[tables[row] + index] * page_stride)
        for head in range(kv_heads):
            key = at(source, row * stride + head * head_dim)
            value = at(key, kv_heads * head_dim)
            keys = at(page, head * 2 * PAGE_TOKENS * padded_dim)
            values = at(keys, (PAGE_TOKENS + slot) * padded_dim)
            for i in range(head_dim):
                store(keys, i * PAGE_TOKENS + slot, load(key, i, 1))
            for i in range(0, whole, LANES):
                store(values, i, load(value, i, LANES))
            for i in range(whole, head_dim):
                store(values, i, load(value, i, 1))
