"""RMS and layer normalisation. Each may write over its input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at, part_of, routine
from partywall.engine.kernels.host import LANES
from partywall.engine.kernels.memory import Rows, padded_floats
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.vector import fma, load, splat, store, total


def rms_norm(program: Program, x: Rows, weight: NDArray[Any], epsilon: float, out: Rows) -> None:
    arrays = (padded_floats(weight), np.array([epsilon], np.float32))
    program.add(_rms_norm, x.padded, x.stride, out.padded, out.stride, x.width, *arrays)


def layer_norm(
    program: Program, x: Rows, weight: NDArray[Any], bias: NDArray[Any], epsilon: float, out: Rows
) -> None:
    arrays = (padded_floats(weight), padded_floats(bias), np.array([epsilon], np.float32))
    program.add(_layer_norm, x.padded, x.stride, out.padded, out.stride, x.width, *arrays)


@routine
def inverse_deviation(x: Pointer, width: int, mean: float, epsilon: float) -> Any:
    whole = width - width % LANES
    lanes = splat(0.0, LANES)
    for i in range(0, whole, LANES):
        centred = load(x, i, LANES) - mean
        lanes = fma(centred, centred, lanes)
    squares = np.float64(total(lanes))
    for i in range(whole, width):
        squares += (x[i] - mean) ** 2
    return np.float32(1 / np.sqrt(squares / width + epsilon))


def _rms_norm(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, out: Pointer, out_stride: int, width: int,
    weight: Pointer, epsilon: Pointer,
) -> None:  # fmt: skip
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        source = at(x, row * x_stride)
        scale = inverse_deviation(source, width, 0.0, epsilon[0])
        for i in range(0, width, LANES):
            store(out, row * out_stride + i, load(source, i, LANES) * scale * load(weight, i, LANES))


def _layer_norm(
    part: int, parts: int, rows: int, scratch: Pointer,
    x: Pointer, x_stride: int, out: Pointer, out_stride: int, width: int,
    weight: Pointer, bias: Pointer, epsilon: Pointer,
) -> None:  # fmt: skip
    whole = width - width % LANES
    first, end = part_of(rows, part, parts)
    for row in range(first, end):
        values = at(x, row * x_stride)
        lanes = splat(0.0, LANES)
        for i in range(0, whole, LANES):
            lanes = lanes + load(values, i, LANES)
        mean = total(lanes) / width
        for i in range(whole, width):  # never the padding, which may hold what a failed step left
            mean += values[i] / width
        scale = inverse_deviation(values, width, mean, epsilon[0])
        for i in range(0, width, LANES):
            centred = (load(values, i, LANES) - mean) * scale
            store(out, row * out_stride + i, fma(centred, load(weight, i, LANES), load(bias, i, LANES)))
