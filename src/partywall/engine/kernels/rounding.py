"""The scales that turn a row of floats into integers. Each depends on that row alone.

A scale is finite only if its row is, so an integer product can hide no NaN or infinity.
"""

from typing import Any

import numpy as np

from partywall.engine.kernels.compiler import Pointer, inlined
from partywall.engine.kernels.host import LANES
from partywall.engine.kernels.vector import fma, keep_first, larger_size, largest_size, load, splat, total

INT16_MAX = 32767
SMALLEST_PEAK = 1e-30  # of a row of zeros, so that every scale can be divided by

_LONGEST_NORM = 46_000
MAX_INPUTS = 2**15
"""Rounding adds at most sqrt(MAX_INPUTS) / 2 = 91 to a norm, and 46,091 squared is under 2^31."""


@inlined
def peak_of(x: Pointer, count: int) -> Any:
    peaks = splat(SMALLEST_PEAK, LANES)
    for i in range(0, count, LANES):
        peaks = larger_size(peaks, keep_first(load(x, i, LANES), count - i, 0.0))
    return largest_size(peaks)


@inlined
def int16_scale(x: Pointer, count: int) -> Any:
    """By Cauchy-Schwarz, the dot product of any two rows that are scaled so fits in 32 bits."""
    unit = np.float32(1)
    peak, norm = _peak_and_norm(x, count, unit)
    if not 1e-15 < peak < 1e15:  # the squares have vanished or overflowed
        unit = peak
        _, norm = _peak_and_norm(x, count, np.float32(1) / unit)
    return np.maximum(peak * np.float32(1 / INT16_MAX), unit * (norm * np.float32(1 / _LONGEST_NORM)))


@inlined
def _peak_and_norm(x: Pointer, count: int, factor: Any) -> tuple[Any, Any]:
    peaks, squares = splat(SMALLEST_PEAK, LANES), splat(0.0, LANES)
    for i in range(0, count, LANES):
        lanes = keep_first(load(x, i, LANES), count - i, 0.0) * factor
        peaks, squares = larger_size(peaks, lanes), fma(lanes, lanes, squares)
    return largest_size(peaks), np.sqrt(total(squares))
