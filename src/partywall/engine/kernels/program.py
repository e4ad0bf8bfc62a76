"""A forward pass as a list of kernel calls, which a team of threads runs without returning to Python.

Each call is cut into parts, which start once every part of the calls before it is done. A thread has the same
share of each call, so that what it wrote is still in its core's cache when it reads it. Then it takes what is
left of the others' shares. No thread waits for another to *arrive*, so a core that is busy with HTTP only
leaves more parts to the rest. While it waits for a call to end, it fetches the weights that it needs next.
"""

import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import (
    Argument,
    Pointer,
    address_of,
    at,
    call,
    inlined,
    intrinsic,
    kinds_of,
    values_of,
)
from partywall.engine.kernels.host import IS_X86
from partywall.engine.kernels.memory import aligned_zeros
from partywall.engine.kernels.tile import CACHE_LINE, fetch

SCRATCH_FLOATS = 2**20

# A call is one row of integers: these fields, then the kernel's own arguments.
_CODE, _PIECES, _WEIGHTS, _PANELS, _PANEL_BYTES, _ARGUMENTS = range(6)
_CALL_SIZE = _ARGUMENTS + 22
# A thread's counters have cache lines of their own: the parts claimed from its shares, and those it has done.
_CLAIMED, _DONE, _COUNTERS_SIZE = 0, 1, 16
_SPINS_BEFORE_SLEEP = 20_000
_ROWS_WORTH_A_PART = 32
_MOST_PARTS_A_THREAD = 4
_EARLY_RUN = 2**14  # a waiting thread fetches STREAMS runs of so many bytes of its next weights


class Program:
    """Built once, over buffers that stay in place. Only the number of rows changes between runs."""

    def __init__(self, *programs: "Program") -> None:
        """It starts with the calls of `programs`."""
        none = np.zeros((0, _CALL_SIZE), np.int64)
        self._calls: NDArray[np.int64] = np.vstack([none, *(program._calls for program in programs)])
        self._referents: list[object] = [*programs]  # keeps the addresses in `_calls` valid
        self._workspaces: dict[tuple[int, int], NDArray[np.int32]] = {}

    @property
    def length(self) -> int:
        return len(self._calls)

    def add(
        self, kernel: Callable[..., None], *arguments: Argument,
        pieces: int = 1, panels: NDArray[Any] | None = None,
    ) -> None:  # fmt: skip
        """Append `kernel(part, parts, rows, scratch, *arguments)`.

        One row can be cut into `pieces`. The parts share out `panels` of weights, if it reads any.
        """
        self._referents += arguments
        row = np.zeros(_CALL_SIZE, np.int64)
        row[_CODE] = address_of(kernel, int, int, int, np.float32, *kinds_of(arguments))
        row[_PIECES] = pieces
        if panels is not None:
            row[_WEIGHTS:_ARGUMENTS] = panels.ctypes.data, len(panels), panels.itemsize
        row[_ARGUMENTS : _ARGUMENTS + len(arguments)] = values_of(arguments)
        self._calls = np.vstack([self._calls, row])

    def workspace(self, rows: int, words: int) -> NDArray[np.int32]:
        """For what one call leaves to the very next. All the calls that ask for this shape get the same."""
        if (rows, words) not in self._workspaces:
            self._workspaces[rows, words] = aligned_zeros((rows, words), np.int32)
        return self._workspaces[rows, words]


class Team:
    """The threads that run programs. Only one thread may call `run`, and it works too."""

    def __init__(self, threads: int) -> None:
        work = address_of(_work, int, np.float32, int, int, np.int64, int, np.int64)
        self._work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(work)  # which releases the GIL
        self._scratch = aligned_zeros(SCRATCH_FLOATS, np.float32)
        self._invitations: SimpleQueue[tuple[list[int], object] | None] = SimpleQueue()
        self.threads = threads
        for thread in range(1, threads):
            threading.Thread(target=self._help, args=(thread,), name="partywall-kernels", daemon=True).start()

    def run(self, program: Program, rows: int, *, start: int = 0, stop: int | None = None) -> None:
        # Each run has its own counters, so a helper that comes late finds only a finished run.
        calls, counters = program._calls[start:stop], np.zeros(self.threads * _COUNTERS_SIZE, np.int64)
        arguments = values_of((self.threads, rows, calls, len(calls), counters))
        for _ in range(self.threads - 1):
            self._invitations.put((arguments, (calls, counters)))
        self._work(0, self._scratch.ctypes.data, *arguments)

    def close(self) -> None:
        for _ in range(self.threads - 1):
            self._invitations.put(None)

    def _help(self, thread: int) -> None:
        scratch = aligned_zeros(SCRATCH_FLOATS, np.float32)
        address = scratch.ctypes.data
        while invitation := self._invitations.get():
            self._work(thread, address, *invitation[0])


def _work(
    thread: int, scratch: Pointer, threads: int, rows: int, calls: Pointer, count: int, counters: Pointer
) -> None:
    # Few rows are bound by memory and want long runs; many are bound by arithmetic and want balance.
    share = min(1 + rows // _ROWS_WORTH_A_PART, _MOST_PARTS_A_THREAD)
    due = fetched = upcoming = 0
    for index in range(count):
        current = at(calls, index * _CALL_SIZE)
        parts = min(current[_PIECES] * rows, share * threads)
        for turn in range(threads):
            owner = (thread + turn) % threads
            claimed = at(counters, owner * _COUNTERS_SIZE + _CLAIMED)
            ticket = _read(claimed)
            while ticket < (index + 1) * share:
                part = owner * share + ticket % share
                if _replace(claimed, ticket, ticket + 1) and part < parts:
                    _invoke(current, (part, parts, rows, scratch))
                    _increment(at(counters, thread * _COUNTERS_SIZE + _DONE))
                ticket = _read(claimed)

        while upcoming < count - 1 and (upcoming <= index or not calls[upcoming * _CALL_SIZE + _PANELS]):
            upcoming, fetched = upcoming + 1, 0
        weights = _share_of_weights(at(calls, upcoming * _CALL_SIZE), thread, threads)
        due, spins = due + parts, 0
        while _done(counters, threads) < due:
            spins += 1
            if fetched < _EARLY_RUN:
                fetch(weights, 1, _EARLY_RUN, fetched, 2 * CACHE_LINE)
                fetched += 2 * CACHE_LINE
            elif spins < _SPINS_BEFORE_SLEEP:
                _pause()
            else:  # the thread that we wait for has lost its core, so offer it this one
                _sleep()


@inlined
def _share_of_weights(call: Pointer, thread: int, threads: int) -> Pointer:
    return _pointer_to(call[_WEIGHTS] + call[_PANELS] * thread // threads * call[_PANEL_BYTES])


@inlined
def _done(counters: Pointer, threads: int) -> int:
    parts = 0
    for thread in range(threads):
        parts += _read(at(counters, thread * _COUNTERS_SIZE + _DONE))
    return parts


@intrinsic
def _pointer_to(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.IntType(8).as_pointer())

    return types.CPointer(types.uint8)(types.int64), emit


@intrinsic
def _invoke(_: Any, current: Any, leading: Any) -> Any:
    """Every argument is one machine word, and the C convention lets a kernel ignore those it lacks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = [builder.load(builder.gep(args[0], [ir.IntType(64)(i)])) for i in range(_CALL_SIZE)]
        arguments = [*cgutils.unpack_tuple(builder, args[1]), *fields[_ARGUMENTS:]]
        kernel = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(fields[_CODE], kernel.as_pointer()), arguments)

    return types.void(current, leading), emit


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
