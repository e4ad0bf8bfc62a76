"""The most that this machine's cores can do: read memory, and multiply in each arithmetic."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from partywall.engine.kernels import amx
from partywall.engine.kernels.compiler import Argument, Pointer, at, prefetch, view
from partywall.engine.kernels.dots import INT8_DOT, INT16_DOT
from partywall.engine.kernels.host import HAS_AMX, LANES, PANEL, TILE_ROWS
from partywall.engine.kernels.memory import aligned_zeros
from partywall.engine.kernels.program import Program, Team
from partywall.engine.kernels.tile import tile_product
from partywall.engine.kernels.vector import load, splat, store

_DEPTH, _REPEATS = 1024, 1000
_STREAMS, _STREAM_FLOATS, _LEAD = 8, 2**23 + 1008, 256
_floats, _pairs, _bytes = tile_product(PANEL), tile_product(PANEL, INT16_DOT), tile_product(PANEL, INT8_DOT)
_PAIR_ROWS, _BYTE_ROWS = INT16_DOT.tile_rows, INT8_DOT.tile_rows


def _read(part: int, parts: int, rows: int, scratch: Pointer, memory: Pointer) -> None:
    sums = splat(0.0, LANES)
    for i in range(0, _STREAM_FLOATS, LANES):
        for stream in range(part * _STREAMS, (part + 1) * _STREAMS):
            prefetch(at(memory, stream * _STREAM_FLOATS + i + _LEAD))
            sums = sums + load(memory, stream * _STREAM_FLOATS + i, LANES)
    store(scratch, 0, sums)


def _vector_tile(part: int, parts: int, rows: int, scratch: Pointer, values: Pointer, bits: int) -> None:
    """The kernels' own tile, on operands that never leave the nearest cache."""
    words, sums = view(values, np.int32), view(scratch, np.int32)
    for _ in range(_REPEATS):
        if bits == 32:
            _floats(TILE_ROWS, (scratch, PANEL, values, 0, values, 1, values, 0, _DEPTH, values, 0))
        elif bits == 16:
            _pairs(_PAIR_ROWS, (sums, PANEL, words, 0, words, 1, words, 0, _DEPTH, words, 0))
        else:
            _bytes(_BYTE_ROWS, (sums, PANEL, words, 0, words, 1, words, 0, _DEPTH, words, 0))


def _matrix_unit(part: int, parts: int, rows: int, scratch: Pointer, values: Pointer) -> None:
    amx.configure()
    amx.load(4, values, amx.SIDE)
    amx.load(5, values, amx.SIDE)
    for _ in range(_REPEATS * _DEPTH // 4):
        amx.signed_by_signed(0, 4, 5)
        amx.signed_by_signed(1, 4, 5)
        amx.signed_by_signed(2, 4, 5)
        amx.signed_by_signed(3, 4, 5)


def probes(team: Team) -> dict[str, Callable[[], float]]:
    """Each measures a rate on all the team's threads: bytes a second for `memory`, and else products."""

    def rate(work: int, kernel: Callable[..., None], *arguments: Argument) -> float:
        program = Program()
        program.add(kernel, *arguments, pieces=team.threads)
        start = time.perf_counter()
        team.run(program, 1)
        return team.threads * work / (time.perf_counter() - start)

    memory = aligned_zeros(team.threads * _STREAMS * _STREAM_FLOATS, np.float32)
    memory[:] = 1
    values = aligned_zeros(2 * _DEPTH, np.float32)
    values[:] = np.random.default_rng(0).normal(size=len(values))
    steps = _REPEATS * _DEPTH
    found: dict[str, Callable[[], float]] = {
        "memory": partial(rate, memory.nbytes // team.threads, _read, memory),
        "float32": partial(rate, steps * TILE_ROWS * PANEL, _vector_tile, values, 32),
        "int16": partial(rate, steps * _PAIR_ROWS * PANEL * 2, _vector_tile, values, 16),
        "int8": partial(rate, steps * _BYTE_ROWS * PANEL * 4, _vector_tile, values, 8),
    }
    if HAS_AMX:
        found["AMX"] = partial(rate, steps * amx.SIDE**3 * 4, _matrix_unit, values)
    return found
