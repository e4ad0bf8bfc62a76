"""How a Python function becomes a kernel, and the few things about memory that Numba lacks."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from partywall.engine.kernels import host  # noqa: F401 (chooses the folder for compiled code)

Pointer = Any
"""An address with an element type: `p[i]` reads, and `at(p, i)` moves it."""

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation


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
    return numba.cfunc(types.void(*signature), cache=True, **_OPTIONS)(function)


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
def as_floats(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(pointer), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to load a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, into_every_level, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, into_every_level, data)

    return types.void(pointer), emit


@routine
def part_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` things that falls to one of `parts` equal parts."""
    return count * part // parts, count * (part + 1) // parts
