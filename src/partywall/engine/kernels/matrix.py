"""What a weight format provides: weights repacked once into panels, and the kernels that multiply by them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.host import PANEL
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.program import Program

HALF_PANEL = PANEL // 2
ABREAST = -(-48 // PANEL)  # the panels that a lone row takes at once
MAX_TILE_ROWS = 32

_PACKING_VALUES = 2**18  # how many are packed at once, to stay in the cache


class Matrix(ABC):
    """The weights and bias of `x @ weight.T + bias`, in panels of PANEL outputs.

    A panel is a record with the fields `bias` and `weights`, and whatever else its format needs.
    """

    bits: ClassVar[float | None] = None
    """What one weight takes, or None for what it takes in the checkpoint."""

    tile_rows: ClassVar[int]
    uses_amx: ClassVar[bool] = False

    multiply_tile: ClassVar[Callable[..., None]]
    """A kernel `(sums, height, x, x_stride, panel, depth, ahead, pace, is_first)`.

    It writes the float results of `height` rows to `sums`, and may use what follows MAX_TILE_ROWS rows
    there. `is_first` is false if this thread's last tile had the same panel. It prefetches as `fetch` does.
    """

    multiply_row: ClassVar[Callable[..., None]]
    """A kernel `(sums, x, panel, panel_bytes, depth, ahead, pace)` with the same bits, for one row.

    It takes ABREAST panels.
    """

    def __init__(self, arena: Arena, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> None:
        self.outputs, self.inputs = weight.shape
        layout = np.dtype([("bias", np.float32, PANEL), *self._fields(weight.dtype)])
        self.panels = arena.zeros((-(-self.outputs // PANEL),), layout)
        if bias is not None:
            self.panels["bias"] = _whole_panels(bias, PANEL)
        step = max(1, _PACKING_VALUES // (PANEL * self.inputs))
        for start in range(0, len(self.panels), step):
            block = _whole_panels(weight[start * PANEL : (start + step) * PANEL], PANEL)
            self._pack(block, self.panels[start : start + step])

    @classmethod
    def for_vocabulary(cls) -> "type[Matrix]":
        """The format of a decoder's embeddings and output layer."""
        return cls

    @property
    @abstractmethod
    def depth(self) -> int:
        """The floats or words in a row of the operand."""

    @abstractmethod
    def operand(self, program: Program, x: Rows) -> NDArray[Any]:
        """`x` as the kernels take it, once what this adds to `program` has run."""

    @abstractmethod
    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        """`weight[indexes]`, so that embeddings tied to the output layer are stored once."""

    @abstractmethod
    def _fields(self, stored: np.dtype[Any]) -> list[Any]:
        """Those of a panel, after its bias."""

    @abstractmethod
    def _pack(self, block: NDArray[Any], panels: NDArray[Any]) -> None:
        """Fill `panels` from weights as [panel, output in panel, input]."""


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Weights or biases in which each panel is half gate and half up, so that one tile has both."""
    halves = [_whole_panels(part, HALF_PANEL) for part in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, *gate.shape[1:])


def _whole_panels(rows: NDArray[Any], size: int) -> NDArray[Any]:
    if missing := -len(rows) % size:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, size, *rows.shape[1:])
