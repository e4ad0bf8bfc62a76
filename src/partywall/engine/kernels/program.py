"""A forward pass as a list of kernel calls, which a team of threads runs without returning to Python.

Each call is cut into parts. A thread claims the next part once every part of the calls before it is
done. No thread waits for another to *arrive*, so a core that is busy with HTTP only leaves more parts to
the rest.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, call, compile_kernel, intrinsic
from partywall.engine.kernels.host import IS_X86
from partywall.engine.kernels.memory import aligned_zeros

SCRATCH_FLOATS = 2**18

# A call is one row of integers: these fields, then the kernel's own arguments.
_CODE, _ROWS, _PARTS, _END, _ARGUMENTS = range(5)
_CALL_SIZE = _ARGUMENTS + 20
# The two counters that threads share, a cache line apart.
_CLAIMED, _DONE = 0, 16
_SPINS_BEFORE_SLEEP = 20_000
_ROWS_WORTH_A_PART = 16
_MOST_PARTS_A_THREAD = 4


class Program:
    """Built once, over buffers that stay in place. Only the number of rows changes between runs."""

    def __init__(self) -> None:
        self._calls = np.zeros((0, _CALL_SIZE), np.int64)
        self._pieces = np.zeros(0, np.int64)
        self._arrays: list[NDArray[Any]] = []  # keeps the addresses in `_calls` valid

    def add(self, kernel: Callable[..., None], *arguments: int | NDArray[Any], pieces: int = 1) -> None:
        """Append `kernel(part, parts, rows, scratch, *arguments)`. One row can be cut into `pieces`."""
        self._arrays += [argument for argument in arguments if isinstance(argument, np.ndarray)]
        kinds = [argument.dtype if isinstance(argument, np.ndarray) else int for argument in arguments]
        values = [
            argument.ctypes.data if isinstance(argument, np.ndarray) else argument for argument in arguments
        ]
        row = np.zeros((1, _CALL_SIZE), np.int64)
        row[0, _CODE] = compile_kernel(kernel, (int, int, int, np.dtype(np.float32), *kinds)).address
        row[0, _ARGUMENTS : _ARGUMENTS + len(values)] = values
        self._calls = np.concatenate([self._calls, row])
        self._pieces = np.append(self._pieces, pieces)

    def _plan(self, rows: int, threads: int) -> NDArray[np.int64]:
        # Few rows are bound by memory and want long runs; many are bound by arithmetic and want balance.
        most_parts = threads * min(1 + rows // _ROWS_WORTH_A_PART, _MOST_PARTS_A_THREAD)
        calls = self._calls.copy()
        calls[:, _ROWS] = rows
        calls[:, _PARTS] = np.minimum(self._pieces * rows, most_parts)
        calls[:, _END] = np.cumsum(calls[:, _PARTS])
        return calls


class Team:
    """The threads that run programs. Only one thread may call `run`, and it works too."""

    def __init__(self, threads: int) -> None:
        integers = np.dtype(np.int64)
        self._work = compile_kernel(_work, (integers, int, integers, np.dtype(np.float32))).ctypes
        self._scratch = aligned_zeros(SCRATCH_FLOATS, np.float32)
        self._invitations: SimpleQueue[tuple[NDArray[np.int64], NDArray[np.int64]] | None] = SimpleQueue()
        self.threads = threads
        for _ in range(threads - 1):
            threading.Thread(target=self._help, name="partywall-kernels", daemon=True).start()

    def run(self, program: Program, rows: int) -> None:
        calls = program._plan(rows, self.threads)
        # Each run has its own calls and counters, so a helper that comes late finds only a finished run.
        counters = np.zeros(2 * _DONE, np.int64)
        for _ in range(self.threads - 1):
            self._invitations.put((calls, counters))
        self._join(calls, counters, self._scratch)

    def close(self) -> None:
        for _ in range(self.threads - 1):
            self._invitations.put(None)

    def _help(self) -> None:
        scratch = aligned_zeros(SCRATCH_FLOATS, np.float32)
        while run := self._invitations.get():
            self._join(*run, scratch)

    def _join(
        self, calls: NDArray[np.int64], counters: NDArray[np.int64], scratch: NDArray[np.float32]
    ) -> None:
        integers, _, _, floats = self._work.argtypes
        self._work(  # ctypes releases the GIL
            calls.ctypes.data_as(integers),
            len(calls),
            counters.ctypes.data_as(integers),
            scratch.ctypes.data_as(floats),
        )


def _work(calls: Pointer, count: int, counters: Pointer, scratch: Pointer) -> None:
    for index in range(count):
        current = at(calls, index * _CALL_SIZE)
        end = current[_END]
        ticket = _read(at(counters, _CLAIMED))
        while ticket < end:
            if _replace(at(counters, _CLAIMED), ticket, ticket + 1):
                _invoke(current, ticket - end + current[_PARTS], scratch)
                _increment(at(counters, _DONE))
            ticket = _read(at(counters, _CLAIMED))
        spins = 0
        while _read(at(counters, _DONE)) < end:
            spins += 1
            if spins < _SPINS_BEFORE_SLEEP:
                _pause()
            else:  # the thread that we wait for has lost its core, so offer it this one
                _sleep()


@intrinsic
def _invoke(_: Any, current: Any, part: Any, scratch: Any) -> Any:
    """Every argument is one machine word, and the C convention lets a kernel ignore those it lacks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = [builder.load(builder.gep(args[0], [ir.IntType(64)(i)])) for i in range(_CALL_SIZE)]
        arguments = [args[1], fields[_PARTS], fields[_ROWS], args[2], *fields[_ARGUMENTS:]]
        kernel = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(fields[_CODE], kernel.as_pointer()), arguments)

    return types.void(current, types.int64, scratch), emit


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(counter), emit


@intrinsic
def _replace(_: Any, counter: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64, types.int64), emit


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.void(counter), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _sleep(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "usleep", ir.IntType(32), ir.IntType(32)(1))

    return types.void(), emit
