"""Arrays laid out for the kernels."""

import mmap
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from partywall.engine.kernels.host import LANES, round_up

WIDEST = 64
"""The most floats that a kernel loads from a row at once."""

_HUGE_PAGE = 2**21
_ARENA_BYTES = 64 * _HUGE_PAGE
_ALIGNMENT = 64


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory only once they are written, in huge pages where the system has them."""
    count = shape if isinstance(shape, int) else prod(shape)
    try:
        memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class Arena:
    """Lays weights end to end, since most are too small for a huge page of their own."""

    def __init__(self) -> None:
        self._free = aligned_zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = aligned_zeros(max(size, _ARENA_BYTES), np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, _ALIGNMENT) :]
        return taken.view(dtype).reshape(shape)


@dataclass(frozen=True)
class Rows:
    """A buffer of activations. Kernels work in whole vectors, so each row runs on into padding."""

    padded: NDArray[np.float32]
    width: int

    @classmethod
    def allocate(cls, count: int, width: int) -> "Rows":
        # The extra line keeps rows whose width is a power of two out of each other's cache sets.
        return cls(aligned_zeros((count, round_up(width, WIDEST) + LANES), np.float32), width)

    @property
    def stride(self) -> int:
        return int(self.padded.shape[1])

    @property
    def values(self) -> NDArray[np.float32]:
        return self.padded[:, : self.width]


def padded_floats(values: NDArray[Any]) -> NDArray[np.float32]:
    """A vector of weights in float32, with zeros after it."""
    return np.pad(values.astype(np.float32), (0, -len(values) % WIDEST))
