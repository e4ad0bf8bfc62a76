"""The register tile: the one loop that does the multiplying, for linear layers and for attention.

It works on floats, or with a `Dot` on words of integers.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from partywall.engine.kernels.compiler import Pointer, at, at_byte, inlined, intrinsic, prefetch, routine
from partywall.engine.kernels.host import PANEL
from partywall.engine.kernels.vector import (
    VectorType,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

CACHE_LINE = 64
STREAMS = PANEL // 16
"""Weights are prefetched from so many places at once. A Xeon reads half as fast again from four as one."""

MultiplyAdd = Callable[[Any, Any, Any, Any], Any]
"""Emits `a * b + c`."""


@intrinsic
def _load_rows(_: Any, pointer: Any, stride: Any, rows: Any, width: Any) -> Any:
    tile = types.UniTuple(VectorType(width.literal_value, pointer.dtype), rows.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _row_addresses(builder, args[0], args[1], len(tile))
        vectors = [emit_load(builder, row, pointer.dtype, tile.dtype.width) for row in addresses]
        return context.make_tuple(builder, tile, vectors)

    return tile(pointer, types.int64, rows, width), emit


@intrinsic
def _store_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for index, row in enumerate(_row_addresses(builder, args[0], args[1], len(tile))):
            emit_store(builder, row, pointer.dtype, builder.extract_value(args[2], index))

    return types.void(pointer, types.int64, tile), emit


def _outer_product(multiply_add: MultiplyAdd) -> Callable[..., Any]:
    @intrinsic
    def add(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
        """tile[i] + column[i * stride] * row, for each i."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            width = tile.dtype.width
            right = emit_load(builder, args[3], row.dtype, width)
            sums = []
            for index, address in enumerate(_row_addresses(builder, args[1], args[2], len(tile))):
                left = emit_splat(builder, builder.load(address), width)
                sums.append(multiply_add(builder, left, right, builder.extract_value(args[0], index)))
            return context.make_tuple(builder, tile, sums)

        return tile(tile, column, types.int64, row), emit

    return add


def _multiples(multiply_add: MultiplyAdd) -> Callable[..., Any]:
    @intrinsic
    def add(_: Any, tile: Any, factor: Any, rows: Any, stride: Any) -> Any:
        """tile[i] + factor[0] * rows[i * stride], for each i."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            width = tile.dtype.width
            left = emit_splat(builder, builder.load(args[1]), width)
            sums = []
            for index, address in enumerate(_row_addresses(builder, args[2], args[3], len(tile))):
                right = emit_load(builder, address, rows.dtype, width)
                sums.append(multiply_add(builder, left, right, builder.extract_value(args[0], index)))
            return context.make_tuple(builder, tile, sums)

        return tile(tile, factor, rows, types.int64), emit

    return add


def _row_addresses(builder: Any, pointer: Any, stride: Any, rows: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(rows)]


@inlined
def fetch(ahead: Pointer, pace: int, depth: int, k: int, steps: int) -> None:
    """Prefetch the share of `steps` steps from `k` on, in STREAMS runs of `depth` steps of `pace` bytes."""
    for offset in range(k * pace, (k + steps) * pace, CACHE_LINE):
        for stream in range(STREAMS):
            prefetch(at_byte(ahead, stream * depth * pace + offset))


def tile_product(width: int, multiply_add: MultiplyAdd = emit_fma) -> Callable[..., None]:
    """A routine for c[rows, width] = start[rows, width] + a[rows, depth] @ b[depth, width], up to 6 rows.

    Each output adds its products one by one from k = 0, so the height of its tile can't change it.
    Meanwhile the routine prefetches, as `fetch` does.
    """
    add_outer_product = _outer_product(multiply_add)

    def of_height(rows: int) -> Callable[..., None]:
        @routine
        def product(
            c: Pointer, c_stride: int, start: Pointer, start_stride: int, a: Pointer, a_stride: int,
            b: Pointer, b_stride: int, depth: int, ahead: Pointer, pace: int,
        ) -> None:  # fmt: skip
            tile = _load_rows(start, start_stride, rows, width)
            for k in range(depth):
                for stream in range(STREAMS):
                    prefetch(at_byte(ahead, (stream * depth + k) * pace))
                tile = add_outer_product(tile, at(a, k), a_stride, at(b, k * b_stride))
            _store_rows(c, c_stride, tile)

        return product

    one, two, three, four, five, six = (of_height(rows) for rows in range(1, 7))

    @routine
    def product(rows: int, operands: tuple[Any, ...]) -> None:
        if rows == 6:
            six(*operands)
        elif rows == 5:
            five(*operands)
        elif rows == 4:
            four(*operands)
        elif rows == 3:
            three(*operands)
        elif rows == 2:
            two(*operands)
        else:
            one(*operands)

    return product


def row_product(width: int, panels: int, multiply_add: MultiplyAdd = emit_fma) -> Callable[..., None]:
    """A routine for c[i, width] = start[i, width] + a[depth] @ b[i, depth, width], over `panels` panels.

    One row in one panel has so few sums that each product would wait for the last. The order of each sum,
    and so its bits, are those of `tile_product`. It prefetches for as many panels as it reads.
    """
    add_multiples = _multiples(multiply_add)

    @routine
    def product(
        c: Pointer, start: Pointer, start_stride: int, a: Pointer,
        b: Pointer, panel_stride: int, b_stride: int, depth: int, ahead: Pointer, pace: int,
    ) -> None:  # fmt: skip
        tile = _load_rows(start, start_stride, panels, width)
        for k in range(depth):
            for stream in range(panels * STREAMS):
                prefetch(at_byte(ahead, (stream * depth + k) * pace))
            tile = add_multiples(tile, at(a, k), at(b, k * b_stride), panel_stride)
        _store_rows(c, width, tile)

    return product
