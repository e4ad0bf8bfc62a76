"""Weights, repacked once into the order in which the tile reads them."""

from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.host import HAS_FLOAT16, PANEL
from partywall.engine.kernels.memory import Arena, padded_floats

INT8_GROUP = 64
"""How many consecutive weights of one output share a scale."""

_HALF = PANEL // 2
_PACKING_BYTES = 2**20  # how much is transposed at once, to stay in the cache


@dataclass(frozen=True)
class Matrix:
    """The weights of `x @ weight.T + bias`, in panels of PANEL outputs. They keep their stored precision."""

    panels: NDArray[Any]  # [panel, input, output in panel]; see `emit_load` for the formats
    scales: NDArray[np.float32]  # int8 only: [panel, group of inputs, output in panel]
    bias: NDArray[np.float32]
    outputs: int

    @classmethod
    def pack(
        cls, arena: Arena, weight: NDArray[Any], bias: NDArray[Any] | None = None, *, int8: bool = False
    ) -> Self:
        outputs, inputs = weight.shape
        count = -(-outputs // PANEL)
        if int8:
            panels = arena.zeros((count, inputs, PANEL), np.int8)
        elif weight.dtype == ml_dtypes.bfloat16:
            panels = arena.zeros((count, inputs, _HALF), np.uint32)
        else:
            is_half = weight.dtype == np.float16 and HAS_FLOAT16
            panels = arena.zeros((count, inputs, PANEL), np.uint16 if is_half else np.float32)
        scales = arena.zeros((count, -(-inputs // INT8_GROUP) if int8 else 0, PANEL), np.float32)

        step = max(1, _PACKING_BYTES // panels[0].nbytes)
        for start in range(0, count, step):
            block = _whole_panels(weight[start * PANEL : (start + step) * PANEL], PANEL)
            if int8:
                block, scales[start : start + step] = _quantize(block)
            elif panels.dtype == np.uint32:
                bits = block.view(np.uint16)
                block = bits[:, _HALF:].astype(np.uint32) << 16 | bits[:, :_HALF]
            elif panels.dtype == np.uint16:
                block = block.view(np.uint16)
            panels[start : start + step] = block.transpose(0, 2, 1)
        return cls(panels, scales, padded_floats(np.zeros(outputs) if bias is None else bias), outputs)

    @property
    def inputs(self) -> int:
        return int(self.panels.shape[1])

    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        """`weight[indexes]`, so that embeddings tied to the output layer are stored once."""
        panel, column = np.divmod(indexes, PANEL)
        rows: NDArray[Any]
        if self.panels.dtype == np.uint32:
            rows = self.panels.view(ml_dtypes.bfloat16)[panel, :, column % _HALF * 2 + column // _HALF]
        elif self.panels.dtype == np.uint16:
            rows = self.panels.view(np.float16)[panel, :, column]
        elif self.panels.dtype == np.int8:
            scales = self.scales[panel, :, column].repeat(INT8_GROUP, axis=1)
            rows = self.panels[panel, :, column] * scales[:, : self.inputs]
        else:
            rows = self.panels[panel, :, column]
        return rows.astype(np.float32)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Weights or biases in which each panel is half gate and half up, so that one tile has both."""
    halves = [_whole_panels(part, _HALF) for part in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, *gate.shape[1:])


def _whole_panels(rows: NDArray[Any], size: int) -> NDArray[Any]:
    if missing := -len(rows) % size:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, size, *rows.shape[1:])


def _quantize(block: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    inputs = block.shape[2]
    groups = np.pad(block.astype(np.float32), ((0, 0), (0, 0), (0, -inputs % INT8_GROUP)))
    groups = groups.reshape(len(block), PANEL, -1, INT8_GROUP)
    scales = np.abs(groups).max(axis=3, keepdims=True) / 127
    levels = np.rint(groups / np.where(scales > 0, scales, 1)).astype(np.int8)
    return levels.reshape(len(block), PANEL, -1)[:, :, :inputs], scales[..., 0].transpose(0, 2, 1)
