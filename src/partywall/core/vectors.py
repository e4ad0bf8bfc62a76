"""Vectors, as the engine and serving both handle them."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def unit_length(vectors: Floats) -> Floats:
    """Of one vector, or of each row."""
    unit: Floats = vectors / np.maximum(np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True)), 1e-12)
    return unit
