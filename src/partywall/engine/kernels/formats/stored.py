"""Weights in the checkpoint's own precision, multiplied in float32."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.compiler import Pointer, at_byte, element_bytes, inlined, view
from partywall.engine.kernels.host import HAS_FLOAT16, PANEL, TILE_ROWS
from partywall.engine.kernels.matrix import ABREAST, HALF_PANEL, Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.tile import row_product, tile_product
from partywall.engine.kernels.vector import stored_bytes

_product = tile_product(PANEL)
_row_product = row_product(PANEL, ABREAST)


@inlined
def _parts(panel: Pointer) -> tuple[Pointer, Pointer, int]:
    """The bias, the weights, and the elements from one input's weights to the next's."""
    width = stored_bytes(panel, PANEL) // element_bytes(panel)
    return view(panel, np.float32), at_byte(panel, 4 * PANEL), width


def _multiply_tile(
    sums: Pointer, height: int, x: Pointer, x_stride: int, panel: Pointer, depth: int,
    ahead: Pointer, pace: int, is_first: int,
) -> None:  # fmt: skip
    bias, weights, width = _parts(panel)
    _product(height, (sums, PANEL, bias, 0, x, x_stride, weights, width, depth, ahead, pace))


def _multiply_row(
    sums: Pointer, x: Pointer, panel: Pointer, panel_bytes: int, depth: int, ahead: Pointer, pace: int
) -> None:
    bias, weights, width = _parts(panel)
    panel_stride = panel_bytes // element_bytes(panel)
    _row_product(sums, bias, panel_bytes // 4, x, weights, panel_stride, width, depth, ahead, pace)


class StoredMatrix(Matrix):
    """Weights are [input, output in panel], in one of the forms that `emit_load` reads."""

    tile_rows = TILE_ROWS
    multiply_tile, multiply_row = _multiply_tile, _multiply_row

    @property
    def depth(self) -> int:
        return int(self.inputs)

    def operand(self, program: Program, x: Rows) -> NDArray[Any]:
        return x.padded

    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        panel, column = np.divmod(indexes, PANEL)
        weights: NDArray[Any] = self.panels["weights"]
        if weights.dtype == np.uint32:
            weights, column = weights.view(ml_dtypes.bfloat16), column % HALF_PANEL * 2 + column // HALF_PANEL
        elif weights.dtype == np.uint16:
            weights = weights.view(np.float16)
        return weights[panel, :, column].astype(np.float32)

    def _fields(self, stored: np.dtype[Any]) -> list[Any]:
        if stored == ml_dtypes.bfloat16:
            return [("weights", np.uint32, (self.inputs, HALF_PANEL))]
        is_half = stored == np.float16 and HAS_FLOAT16
        return [("weights", np.uint16 if is_half else np.float32, (self.inputs, PANEL))]

    def _pack(self, block: NDArray[Any], panels: NDArray[Any]) -> None:
        if panels["weights"].dtype == np.uint32:
            bits = block.view(np.uint16)
            block = bits[:, HALF_PANEL:].astype(np.uint32) << 16 | bits[:, :HALF_PANEL]
        elif panels["weights"].dtype == np.uint16:
            block = block.view(np.uint16)
        panels["weights"] = block.transpose(0, 2, 1)
