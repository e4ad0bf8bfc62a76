"""SmolLM3: Llama in which some layers have no positions."""

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.llama import Llama
from partywall.engine.models.layers import Layers
from partywall.engine.models.weights import Tensors


class SmolLM3(Llama):
    defaults = Llama.defaults | {
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }
    only = Llama.only | {"use_sliding_window": False}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        layers, interval = range(self.shape.layers), self.settings.size("no_rope_layer_interval")
        # Despite its name, this list has a 1 for each layer that does rotate.
        stated = self.settings.get("no_rope_layers")
        self._rotates = [stated[layer] if stated else (layer + 1) % interval for layer in layers]

    def add_positions(self, layers: Layers, attention: Tensors, index: int) -> None:
        if self._rotates[index]:
            layers.rotate(self.rope)
