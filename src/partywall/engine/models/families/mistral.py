"""Mistral: Llama with one sliding window for all layers."""

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.llama import Llama


class Mistral(Llama):
    defaults = Llama.defaults | {"sliding_window": 4096, "num_key_value_heads": 8}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.qkv_bias = self.output_bias = self.mlp_bias = False

    def read_windows(self) -> list[int | None]:
        self.settings.one_of("layer_types", [None])
        return [self.settings.optional_size("sliding_window")] * self.shape.layers
