"""Functions of each lane, as exact as float32 unless rough. A NaN stays one, so that the engine sees it."""

from partywall.engine.kernels.compiler import inlined
from partywall.engine.kernels.vector import Vector, absolute, fma, shift_into_exponent, where_less

# Adding this rounds a float to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4
_TANH_GAIN = 1.5957691216057308  # twice the root of 2 / pi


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
def rough_exp2(x: Vector) -> Vector:
    """2^x for x up to 0, within 4e-6. Exactly 1 at 0, and exactly 0 at minus infinity."""
    bounded = where_less(x, -127.0, -127.0, x)
    rounded = bounded + _ROUNDER
    rest = bounded - (rounded - _ROUNDER)
    series = fma(fma(fma(fma(rest, 0.00958285, 0.05590642), rest, 0.24024099), rest, 0.69312419), rest, 1.0)
    return series * shift_into_exponent(rounded)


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


@inlined
def tanh_gelu(x: Vector) -> Vector:
    """The approximation that Gemma was trained with. Half of 1 + tanh(z) is the sigmoid of 2z."""
    return x / (1.0 + exp(x * fma(x * x, -0.044715 * _TANH_GAIN, -_TANH_GAIN)))


@inlined
def rough_gelu(x: Vector) -> Vector:
    """Within 2e-6, in half the time. The series is a minimax fit to the logarithm of the normal's tail."""
    size = absolute(x)
    series = fma(fma(fma(size, -4.88117256e-4, 7.19880549e-3), size, -5.21468026e-2), size, -0.459595712)
    tail = rough_exp2(fma(fma(series, size, -1.15100058), size, -1.0))
    return where_less(x, 0.0, 0.0, x) - size * tail
