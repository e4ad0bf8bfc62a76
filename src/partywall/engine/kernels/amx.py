"""Products of bytes on Intel's matrix unit. The sums are those of `INT8_DOT`, so either may take a row."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from partywall.engine.kernels.compiler import Pointer, at, call, inlined, intrinsic, routine
from partywall.engine.kernels.host import PANEL
from partywall.engine.kernels.tile import fetch

SIDE = 16  # a register holds SIDE rows of SIDE words

# Palette 1, with each of the 8 registers at its full size.
_SHAPES = np.zeros(64, np.uint8)
_SHAPES[0], _SHAPES[16:32:2], _SHAPES[48:56] = 1, 4 * SIDE, SIDE


@intrinsic
def configure(_: Any) -> Any:
    """A thread must do this before its first product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shapes = context.insert_const_bytes(builder.module, _SHAPES.tobytes(), "amx_shapes")
        call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), builder.bitcast(shapes, cgutils.voidptr_t))

    return types.void(), emit


def _transfer(instruction: str) -> Any:
    @intrinsic
    def transfer(_: Any, register: Any, pointer: Any, stride: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address = builder.bitcast(args[1], cgutils.voidptr_t)
            pitch = builder.mul(args[2], args[2].type(4))
            call(builder, instruction, ir.VoidType(), ir.IntType(8)(register.literal_value), address, pitch)

        return types.void(register, pointer, types.int64), emit

    return transfer


def _arithmetic(instruction: str) -> Any:
    @intrinsic
    def add_product(_: Any, sums: Any, rows: Any, weights: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            registers = (ir.IntType(8)(register.literal_value) for register in (sums, rows, weights))
            call(builder, instruction, ir.VoidType(), *registers)

        return types.void(sums, rows, weights), emit

    return add_product


@intrinsic
def zero(_: Any, register: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "llvm.x86.tilezero", ir.VoidType(), ir.IntType(8)(register.literal_value))

    return types.void(register), emit


load, store = _transfer("llvm.x86.tileloadd64"), _transfer("llvm.x86.tilestored64")
stream = _transfer("llvm.x86.tileloaddt164")  # a load that the nearest cache need not keep
signed_by_signed, signed_by_unsigned, unsigned_by_signed, unsigned_by_unsigned = (
    _arithmetic(f"llvm.x86.tdpb{signs}d") for signs in ("ss", "su", "us", "uu")
)


@routine
def product(
    height: int, c: Pointer, start: Pointer, a: Pointer, a_stride: int,
    b: Pointer, depth: int, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    """c[height, PANEL] = start[PANEL] + a[height, depth] @ b[depth, PANEL], for up to 2 * SIDE rows.

    It works on whole registers, so `a` and `c` must have room past `height`.
    """
    if height <= SIDE:
        _one_by_four(c, start, a, a_stride, b, depth, ahead, pace)
        return
    for half in range(2):
        _two_by_two(half, c, start, a, a_stride, b, depth, ahead, pace)


@inlined
def _one_by_four(
    c: Pointer, start: Pointer, a: Pointer, a_stride: int, b: Pointer, depth: int, ahead: Pointer, pace: int
) -> None:
    load(0, start, 0)
    load(1, at(start, SIDE), 0)
    load(2, at(start, 2 * SIDE), 0)
    load(3, at(start, 3 * SIDE), 0)
    for k in range(0, depth, SIDE):
        fetch(ahead, pace, depth, k, SIDE // 2)
        load(4, at(a, k), a_stride)
        stream(5, at(b, k * PANEL), PANEL)
        unsigned_by_signed(0, 4, 5)
        stream(6, at(b, k * PANEL + SIDE), PANEL)
        unsigned_by_signed(1, 4, 6)
        fetch(ahead, pace, depth, k + SIDE // 2, SIDE // 2)
        stream(7, at(b, k * PANEL + 2 * SIDE), PANEL)
        unsigned_by_signed(2, 4, 7)
        stream(5, at(b, k * PANEL + 3 * SIDE), PANEL)
        unsigned_by_signed(3, 4, 5)
    store(0, c, PANEL)
    store(1, at(c, SIDE), PANEL)
    store(2, at(c, 2 * SIDE), PANEL)
    store(3, at(c, 3 * SIDE), PANEL)


@inlined
def _two_by_two(
    half: int, c: Pointer, start: Pointer, a: Pointer, a_stride: int,
    b: Pointer, depth: int, ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    column = half * 2 * SIDE
    c, start, b = at(c, column), at(start, column), at(b, column)
    load(0, start, 0)
    load(1, at(start, SIDE), 0)
    load(2, start, 0)
    load(3, at(start, SIDE), 0)
    for k in range(0, depth, SIDE):
        fetch(ahead, pace, depth, (half * depth + k) // 2, SIDE // 2)
        stream(4, at(a, k), a_stride)
        load(6, at(b, k * PANEL), PANEL)
        unsigned_by_signed(0, 4, 6)
        load(7, at(b, k * PANEL + SIDE), PANEL)
        unsigned_by_signed(1, 4, 7)
        stream(5, at(a, SIDE * a_stride + k), a_stride)
        unsigned_by_signed(2, 5, 6)
        unsigned_by_signed(3, 5, 7)
    store(0, c, PANEL)
    store(1, at(c, SIDE), PANEL)
    store(2, at(c, SIDE * PANEL), PANEL)
    store(3, at(c, SIDE * PANEL + SIDE), PANEL)
