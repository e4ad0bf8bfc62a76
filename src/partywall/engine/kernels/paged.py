"""Keys and values in pages: their layout, where each row of a batch belongs, and writing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, inlined, like, part_of, view
from partywall.engine.kernels.host import LANES, round_up
from partywall.engine.kernels.memory import Rows, aligned_zeros
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.rounding import INT16_MAX, int16_scale, peak_of
from partywall.engine.kernels.vector import keep_first, load, store

PAGE_TOKENS = LANES


@dataclass(frozen=True)
class KVLayout:
    layers: int
    heads: int  # of queries
    kv_heads: int
    head_dim: int
    dtype: Literal["int16", "float32"] = "float32"
    is_quantized: bool = False  # the model

    @property
    def is_integer(self) -> bool:
        """Whether attention multiplies the pages' integers as they are."""
        return self.is_quantized and self.dtype == "int16"

    @property
    def padded_dim(self) -> int:
        return round_up(self.head_dim, LANES)

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """For each layer and head: keys as [dimension, token], values as [token, dimension], then scales.

        Each key and each value has a float32 scale of its own. With that, int16 takes the room of float16,
        is several times as exact, and can't overflow.
        """
        scales = 2 * PAGE_TOKENS * 4 // np.dtype(self.dtype).itemsize
        return self.layers, self.kv_heads, 2 * PAGE_TOKENS * self.padded_dim + scales

    @property
    def token_bytes(self) -> int:
        return prod(self.page_shape) * np.dtype(self.dtype).itemsize // PAGE_TOKENS


class KVPages:
    def __init__(self, layout: KVLayout, count: int) -> None:
        self.layout = layout
        self.memory = aligned_zeros((count, *layout.page_shape), layout.dtype)

    def zero(self, page: int) -> None:
        self.memory[page].view(np.uint8).fill(0)

    def bytes_of(self, page: int) -> memoryview:
        return memoryview(self.memory[page]).cast("B")

    def of_layer(self, layer: int) -> tuple[NDArray[Any], int, int, int]:
        """A kernel's view: the layer's part of page 0, the strides of pages and heads, and `padded_dim`."""
        shape = self.layout.page_shape
        return self.memory[0, layer], prod(shape), shape[2], self.layout.padded_dim


class RowLayout:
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


def write_kv(program: Program, qkv: Rows, kv: KVPages, layer: int, placement: RowLayout) -> None:
    """Copy each row's keys and values, which follow its queries, into its page."""
    layout = kv.layout
    program.add(
        _write_kv,
        *(qkv.padded[:, layout.heads * layout.head_dim :], qkv.stride, layout.kv_heads, layout.head_dim),
        *(*kv.of_layer(layer), placement.positions, placement.tables, placement.pages),
        *(layout.dtype == "int16", layout.is_integer),
    )


def _write_kv(
    part: int, parts: int, rows: int, scratch: Pointer,
    source: Pointer, stride: int, kv_heads: int, head_dim: int,
    memory: Pointer, page_stride: int, head_stride: int, padded_dim: int,
    positions: Pointer, tables: Pointer, pages: Pointer, is_int16: int, is_integer: int,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        index, slot = divmod(positions[row], PAGE_TOKENS)
        page = at(memory, pages[tables[row] + index] * page_stride)
        for head in range(kv_heads):
            keys = at(page, head * head_stride)
            values = at(keys, (PAGE_TOKENS + slot) * padded_dim)
            scales = view(at(keys, 2 * PAGE_TOKENS * padded_dim), np.float32)
            key = at(source, row * stride + head * head_dim)
            value = at(key, kv_heads * head_dim)

            key_scale = value_scale = np.float32(1)
            if is_int16:
                key_scale = int16_scale(key, head_dim) if is_integer else _full_range(key, head_dim)
                value_scale = _full_range(value, head_dim)
            scales[slot], scales[PAGE_TOKENS + slot] = key_scale, value_scale
            rounded = like(scratch, memory)
            for i in range(0, padded_dim, LANES):
                store(rounded, i, load(key, i, LANES) / key_scale)
                store(values, i, keep_first(load(value, i, LANES), head_dim - i, 0.0) / value_scale)
            for i in range(head_dim):
                keys[i * PAGE_TOKENS + slot] = rounded[i]


@inlined
def _full_range(x: Pointer, count: int) -> Any:
    return peak_of(x, count) / np.float32(INT16_MAX)
