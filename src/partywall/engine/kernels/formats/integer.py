"""What the integer formats share.

A row of activations and a row of weights each become integers and one scale, by the same kernel. A result
is one exact integer sum, times the two scales. So nothing in it depends on the rows beside it.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from partywall.core.errors import SetupError
from partywall.engine.kernels.compiler import Pointer, at, inlined, run_now, view
from partywall.engine.kernels.dots import Dot
from partywall.engine.kernels.host import LANES, PANEL, round_up
from partywall.engine.kernels.matrix import ABREAST, MAX_TILE_ROWS, Matrix
from partywall.engine.kernels.memory import WIDEST, Rows
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.rounding import MAX_INPUTS
from partywall.engine.kernels.vector import fma, load, store, to_floats

# Where the fields of a panel are, in words.
_BIAS, _SCALES, STARTS, WEIGHTS = range(0, 4 * PANEL, PANEL)


class IntegerMatrix(Matrix):
    """Weights are words, as [word of inputs, output in panel]."""

    level_type: ClassVar[type[np.signedinteger[Any]]]
    dot: ClassVar[Dot]

    quantize: ClassVar[Callable[..., None]]
    """A kernel `(part, parts, rows, scratch, x, x_stride, width, out, out_stride, depth, offset)`.

    Each row of `out` gets `depth` words of integers, each plus `offset`, and then its scale.
    """

    @property
    def depth(self) -> int:
        return round_up(self.inputs, WIDEST) * np.dtype(self.level_type).itemsize // 4

    def operand(self, program: Program, x: Rows) -> NDArray[Any]:
        out = program.workspace(len(x.padded) + MAX_TILE_ROWS, self.depth + LANES)
        program.add(type(self).quantize, *self._quantizing(x, out), self.dot.row_offset)
        return out

    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        panel, column = np.divmod(indexes, PANEL)
        values = self._read(panel, column)
        values *= self.panels["scales"][panel, column, None]
        return values[:, : self.inputs]

    def _read(self, panel: NDArray[np.intp], column: NDArray[np.intp]) -> NDArray[np.float32]:
        """Rows of weights, with all that `quantize` and `_store` did undone, but for their scales."""
        words = np.ascontiguousarray(self.panels["weights"][panel, :, column])
        return words.view(self.level_type).astype(np.float32)

    def _fields(self, stored: np.dtype[Any]) -> list[Any]:
        if self.inputs > MAX_INPUTS:
            raise SetupError(
                f"a layer has {self.inputs:,} inputs, and past {MAX_INPUTS:,} an integer sum could overflow: "
                "leave `quantize` out"
            )
        return [("scales", np.float32, PANEL), ("starts", np.int32, PANEL), self._weights_field()]

    def _weights_field(self) -> Any:
        return "weights", np.int32, (self.depth, PANEL)

    def _pack(self, block: NDArray[Any], panels: NDArray[Any]) -> None:
        floats = Rows(np.empty((len(block) * PANEL, round_up(self.inputs, WIDEST)), np.float32), self.inputs)
        floats.values[:] = block.reshape(-1, self.inputs)
        out, scratch = np.empty((len(floats.padded), self.depth + 1), np.int32), floats.padded[0].copy()
        run_now(type(self).quantize, 0, 1, len(out), scratch, *self._quantizing(floats, out), 0)

        words = out.reshape(len(block), PANEL, -1)
        panels["scales"] = words[..., -1].view(np.float32)
        levels = self._store(np.ascontiguousarray(words[..., :-1]).view(self.level_type), panels)
        if self.dot.row_offset:  # each sum starts at minus what the offset will add to it
            panels["starts"] = -self.dot.row_offset * levels.sum(axis=2, dtype=np.int32)

    def _store(self, levels: NDArray[Any], panels: NDArray[Any]) -> NDArray[Any]:
        """Write levels, as [panel, output in panel, input], and return them as the kernels will see them."""
        panels["weights"] = levels.view(np.int32).transpose(0, 2, 1)
        return levels

    def _quantizing(self, x: Rows, out: NDArray[np.int32]) -> tuple[Any, ...]:
        return x.padded, x.stride, x.width, out, out.shape[1], self.depth


@inlined
def tile_operands(
    sums: Pointer, x: Pointer, x_stride: int, panel: Pointer, weights: Pointer, depth: int,
    ahead: Pointer, pace: int,
) -> tuple[Any, ...]:  # fmt: skip
    """For a `tile_product`."""
    return view(sums, np.int32), PANEL, at(panel, STARTS), 0, x, x_stride, weights, PANEL, depth, ahead, pace


@inlined
def row_operands(sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int) -> tuple[Any, ...]:
    """For a `row_product`."""
    starts, weights, stride = at(panel, STARTS), at(panel, WEIGHTS), panel_bytes // 4
    return view(sums, np.int32), starts, stride, x, weights, stride, PANEL, depth


@inlined
def rescale_tile(sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int) -> None:
    """Turn integer sums into results, in place."""
    fields = view(panel, np.float32)
    bias, scales = load(fields, _BIAS, PANEL), load(fields, _SCALES, PANEL)
    for i in range(height):
        row_scale = view(x, np.float32)[i * x_stride + depth]
        products = to_floats(load(view(sums, np.int32), i * PANEL, PANEL))
        store(sums, i * PANEL, fma(products * scales, row_scale, bias))


@inlined
def rescale_row(sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int) -> None:
    for i in range(ABREAST):
        rescale_tile(at(sums, i * PANEL), 1, x, 0, at(panel, i * panel_bytes // 4), depth)
