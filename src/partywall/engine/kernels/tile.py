"""The register tile: the one loop that does the multiplying, for linear layers and for attention."""

from collections.abc import Callable
from typing import Any

from numba import types

from partywall.engine.kernels.compiler import Pointer, at, intrinsic, prefetch, routine
from partywall.engine.kernels.vector import VectorType, emit_fma, emit_load, emit_splat, emit_store

CACHE_LINE = 64


@intrinsic
def _load_rows(_: Any, pointer: Any, stride: Any, rows: Any, width: Any) -> Any:
    tile = types.UniTuple(VectorType(width.literal_value), rows.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _row_addresses(builder, args[0], args[1], len(tile))
        vectors = [emit_load(builder, row, types.float32, tile.dtype.width) for row in addresses]
        return context.make_tuple(builder, tile, vectors)

    return tile(pointer, types.int64, rows, width), emit


@intrinsic
def _store_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for index, row in enumerate(_row_addresses(builder, args[0], args[1], len(tile))):
            emit_store(builder, row, types.float32, builder.extract_value(args[2], index))

    return types.void(pointer, types.int64, tile), emit


@intrinsic
def _add_outer_product(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """tile[i] + column[i * stride] * row, for each i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width = tile.dtype.width
        right = emit_load(builder, args[3], row.dtype, width)
        sums = []
        for index, address in enumerate(_row_addresses(builder, args[1], args[2], len(tile))):
            left = emit_splat(builder, builder.load(address), width)
            sums.append(emit_fma(builder, left, right, builder.extract_value(args[0], index)))
        return context.make_tuple(builder, tile, sums)

    return tile(tile, column, types.int64, row), emit


@intrinsic
def _lines(_: Any, pointer: Any, width: Any) -> Any:
    """How many cache lines `width` values take, as a constant."""
    size = 2 if pointer.dtype == types.uint32 else pointer.dtype.bitwidth // 8
    count = -(-size * width.literal_value // CACHE_LINE)
    return types.int64(pointer, width), lambda context, *_: context.get_constant(types.int64, count)


def _row_addresses(builder: Any, pointer: Any, stride: Any, rows: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(rows)]


def tile_product(width: int) -> Callable[..., None]:
    """A routine for c[rows, width] += a[rows, depth] @ b[depth, width], with up to TILE_ROWS rows.

    Each output adds its products one by one from k = 0, so the height of its tile can't change it.
    Meanwhile the routine prefetches from `ahead` on, moving `pace` elements for each k.
    """

    def of_height(rows: int) -> Callable[..., None]:
        @routine
        def product(
            c: Pointer, c_stride: int, a: Pointer, a_stride: int, b: Pointer, b_stride: int,
            depth: int, ahead: Pointer, pace: int,
        ) -> None:  # fmt: skip
            tile = _load_rows(c, c_stride, rows, width)
            lines = _lines(b, width)
            for k in range(depth):
                for line in range(lines):
                    prefetch(at(ahead, k * pace + line * (pace // lines)))
                tile = _add_outer_product(tile, at(a, k), a_stride, at(b, k * b_stride))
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
