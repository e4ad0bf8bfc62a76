"""What a model family provides: the meaning of its config, and a recipe over the shared layers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from partywall.checkpoint.hub import Checkpoint
from partywall.core.vectors import Floats
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.models.head import Head
from partywall.engine.models.layers import Layers
from partywall.engine.models.settings import Settings, Shape
from partywall.engine.models.weights import Tensors, Weights

_NEVER_SET = {
    "quantization_config": None,
    "per_layer_config": None,
    "auto_map": None,  # the model has code of its own
}


@dataclass(frozen=True, slots=True)
class TokenRows:
    """A batch, with its inputs end to end."""

    ids: NDArray[np.intp]
    positions: NDArray[np.int32]  # in each one's own sequence
    segment_ids: NDArray[np.intp]  # empty for a model that generates


Embed = Callable[[TokenRows], Floats]


class Family(ABC):
    """Making one reads only the config, and refuses all that it can before any weights are fetched."""

    defaults: ClassVar[dict[str, Any]] = {}
    """What Transformers assumes where the config is silent."""

    spellings: ClassVar[dict[str, str]] = {}
    """The family's own name for a usual key, such as `hidden_size`."""

    only: ClassVar[dict[str, Any]] = {}
    """The one value that is implemented, of each setting that the recipe doesn't read."""

    has_own_code: ClassVar[bool] = False
    """Whether checkpoints come with their authors' code (`auto_map`), which does what the recipe does."""

    epsilon_key: ClassVar[str]

    words: ClassVar[str]
    """The tensor of token embeddings. Whatever precedes this name precedes those of all the layers."""

    unused: ClassVar[tuple[str, ...]] = ()
    """Patterns of tensors that may be left over: buffers, and heads from pre-training."""

    is_causal = False
    shape: Shape
    default_window: int | None = None  # if a longer one changes the results of short inputs

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings = Settings(checkpoint, self.defaults, self.spellings)
        for key, value in {**_NEVER_SET, **self.only}.items():
            if not (key == "auto_map" and self.has_own_code):
                self.settings.one_of(key, [None, value])
        self.shape = self.settings.shape(self.epsilon_key)

    @abstractmethod
    def add_embeddings(self, layers: Layers) -> Embed:
        """Returns what looks up a batch's first states."""

    @abstractmethod
    def add_layer(self, layers: Layers, index: int) -> None: ...

    def add_last_norm(self, layers: Layers) -> Rows:
        return layers.x

    def add_classifier(self, head: Head, tensors: Tensors, labels: int) -> None:
        """An encoder's, for a checkpoint that ends in ForSequenceClassification."""
        raise NotImplementedError

    def add_logits(self, layers: Layers, states: Rows) -> Rows:
        """A decoder's."""
        raise NotImplementedError

    def output_rows(self, tensors: Tensors, ids: list[int]) -> Floats:
        """A decoder's: the weights that give the logits of those tokens alone."""
        raise NotImplementedError

    def size(self, weights: Weights, weight_format: type[Matrix]) -> int:
        """About how many bytes the weights will take."""
        return weights.size(
            lambda name: (
                weight_format.bits if re.search(r"layers?\.\d", name) else self.word_bits(weight_format)
            )
        )

    def word_bits(self, weight_format: type[Matrix]) -> float | None:
        """None, as embeddings that are only looked up stay as they are stored."""
        return None

    def identity(self, window: int) -> str:
        """All that the config and the window decide about a result's bits."""
        return json.dumps(
            [self.settings.checkpoint.config, window > (self.default_window or window)], sort_keys=True
        )
