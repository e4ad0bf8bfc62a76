"""How a Python function becomes a kernel, and the few things about memory that Numba lacks."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic as numba_intrinsic
from numpy.typing import NDArray

from partywall.engine.kernels.code_cache import CodeCache

Pointer = Any
"""An address with an element type: `p[i]` reads, and `at(p, i)` moves it."""

Argument = int | NDArray[Any]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation
_ROW_BLOCK = 128


def routine(function: FunctionT, *, inline: bool = False) -> FunctionT:
    """A function that kernels call."""
    jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=inline, **_OPTIONS)
    return cast(FunctionT, jit(function))


def inlined(function: FunctionT) -> FunctionT:
    """A routine so short that calling it would cost as much as running it."""
    return routine(function, inline=True)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM IR. The definition takes types, and returns a signature and an emitter."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))


@cache
def compile_kernel(function: Callable[..., None], parameters: tuple[Any, ...]) -> Any:
    """Machine code with a C signature. A parameter is `int`, or the dtype that a pointer points to."""
    signature = [
        types.int64 if kind is int else types.CPointer(numba.from_dtype(kind)) for kind in parameters
    ]
    kernel: Any = CFunc(function, (tuple(signature), types.void), locals={}, options=dict(_OPTIONS))
    kernel._cache = CodeCache(function)  # Numba has no public way to choose one
    kernel.compile()
    return kernel


def kinds_of(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    return tuple(argument.dtype if isinstance(argument, np.ndarray) else int for argument in arguments)


def values_of(arguments: Sequence[Argument]) -> list[int]:
    return [argument.ctypes.data if isinstance(argument, np.ndarray) else argument for argument in arguments]


def address_of(function: Callable[..., None], *parameters: Any) -> int:
    """For `invoke`. Numba can't keep on disk a kernel that takes a function in any other way."""
    kinds = tuple(kind if kind is int else np.dtype(kind) for kind in parameters)
    return int(compile_kernel(function, kinds).address)


def run_now(function: Callable[..., None], *arguments: Argument) -> None:
    """Call a kernel on this thread, outside any program."""
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    prototype(compile_kernel(function, kinds_of(arguments)).address)(*values_of(arguments))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(
        args[0], args[1:]
    )


@intrinsic
def at_byte(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        moved = builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), args[1:])
        return builder.bitcast(moved, args[0].type)

    return pointer(pointer, types.int64), emit


@intrinsic
def element_bytes(_: Any, pointer: Any) -> Any:
    size = pointer.dtype.bitwidth // 8
    return types.int64(pointer), lambda context, *_: context.get_constant(types.int64, size)


@intrinsic
def view(_: Any, pointer: Any, dtype: Any) -> Any:
    """The same address, with elements of a NumPy type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(pointer, dtype), emit


@intrinsic
def like(_: Any, pointer: Any, other: Any) -> Any:
    """The same address, with the elements of `other`."""
    return other(pointer, other), lambda context, builder, signature, args: builder.bitcast(
        args[0], args[1].type
    )


@intrinsic
def invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call what `address_of` compiled, with a tuple of pointers and integers. Nothing checks their types."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [
            value if isinstance(kind, types.CPointer) else context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        ]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(types.int64, arguments), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to load a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, into_second_level, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, into_second_level, data)

    return types.void(pointer), emit


@routine
def part_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` things that falls to one of `parts` equal parts."""
    return count * part // parts, count * (part + 1) // parts


@routine
def row_blocks(rows: int) -> int:
    """Kernels take rows by blocks, which stay in one core's cache. An even number suits two threads."""
    return 1 if rows <= _ROW_BLOCK else -(-rows // (2 * _ROW_BLOCK)) * 2
