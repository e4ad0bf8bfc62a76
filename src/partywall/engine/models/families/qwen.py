"""Qwen2 and Qwen3: Llama with biases, or with a norm on each head. Later layers may have a sliding window."""

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.llama import Llama
from partywall.engine.models.layers import Layers
from partywall.engine.models.settings import LOCAL
from partywall.engine.models.weights import Tensors


class Qwen2(Llama):
    defaults = Llama.defaults | {"sliding_window": 4096, "max_window_layers": 28}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.qkv_bias, self.output_bias, self.mlp_bias = True, False, False

    def read_windows(self) -> list[int | None]:
        settings = self.settings
        window = settings.optional_size("sliding_window") if settings.get("use_sliding_window") else None
        kinds = settings.layer_types(lambda layer: layer >= settings.get("max_window_layers"))
        return [window if kind == LOCAL else None for kind in kinds]


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.qkv_bias = self.output_bias = bool(self.settings.get("attention_bias"))

    def add_positions(self, layers: Layers, attention: Tensors, index: int) -> None:
        head_dim = self.shape.head_dim
        layers.norm_heads(attention.weight("q_norm", head_dim), attention.weight("k_norm", head_dim))
        layers.rotate(self.rope)
