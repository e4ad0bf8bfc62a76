"""Functions of each lane, good to float32's precision. A NaN stays a NaN, so that the engine sees it."""

from partywall.engine.kernels.compiler import inlined
from partywall.engine.kernels.vector import Vector, fma, shift_into_exponent, where_less

# Adding this rounds a float to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4


@inlined
def exp(x: Vector) -> Vector:
    """2^n times a Taylor series of the rest. Exactly 1 at 0, and exactly 0 at minus infinity."""
    bounded = where_less(88.0, x, 88.0, x)
    rounded = fma(bounded, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, bounded))
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 1 / 2), rest, 1.0), rest, 1.0)
    return where_less(x, -87.0, 0.0, series * shift_into_exponent(rounded))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def gelu(x: Vector) -> Vector:
    """The exact GELU, through formula 7.1.26 of Abramowitz and Stegun for erfc."""
    size = where_less(x, 0.0, 0.0 - x, x)
    t = 1.0 / fma(size, 0.3275911 / 2**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * 0.5 * exp(x * x * -0.5)
    return x * where_less(x, 0.0, tail, 1.0 - tail)
