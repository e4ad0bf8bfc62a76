"""Gemma 3 for text: local and global layers, with a norm on both sides of each branch.

EmbeddingGemma is the same network, attending in both directions.
"""

import numpy as np

from partywall.checkpoint.hub import Checkpoint
from partywall.core.vectors import Floats
from partywall.engine.kernels.linear import Then
from partywall.engine.kernels.memory import Rows
from partywall.engine.models.families.llama import Llama
from partywall.engine.models.layers import Layers
from partywall.engine.models.rope import Rope, stated_rope_of
from partywall.engine.models.settings import GLOBAL, LOCAL
from partywall.engine.models.weights import Tensors


class Gemma3(Llama):
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    }
    only = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "is_causal": True,
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = self.settings
        self.is_causal = not settings.get("use_bidirectional_attention")
        self.embedding_factor = self.shape.hidden**0.5
        self.score_scale = settings.number("query_pre_attn_scalar") ** -0.5
        local = stated_rope_of(settings, LOCAL, is_scaled=False)
        self._local_rope = Rope(settings, local, dims=self.shape.head_dim, theta_key="rope_local_base_freq")

    def read_rope(self) -> Rope:
        stated = stated_rope_of(self.settings, GLOBAL, is_scaled=True)
        return Rope(self.settings, stated, dims=self.shape.head_dim, theta_key="rope_theta")

    def read_windows(self) -> list[int | None]:
        settings = self.settings
        kinds = settings.layer_types(lambda layer: (layer + 1) % settings.size("sliding_window_pattern") > 0)
        return [settings.size("sliding_window") if kind == LOCAL else None for kind in kinds]

    def add_layer(self, layers: Layers, index: int) -> None:
        shape, block = self.shape, layers.tensors.under(f"layers.{index}")
        attention, window = block.under("self_attn"), self.sliding_windows[index]
        reach = window and (window - 1 if self.is_causal else window // 2)

        layers.project(
            layers.rms_norm(_gain(block, "input_layernorm", shape.hidden)), self.take_qkv(attention)
        )
        layers.norm_heads(
            _gain(attention, "q_norm", shape.head_dim), _gain(attention, "k_norm", shape.head_dim)
        )
        layers.rotate(self._local_rope if window else self.rope)
        attended = layers.attend(reach=reach, score_scale=self.score_scale)
        output = attention.dense("o_proj", shape.hidden, shape.queries, bias=self.output_bias)
        layers.add(attended, output, norm=_gain(block, "post_attention_layernorm", shape.hidden))

        gate, up, down = self.take_mlp(block)
        normed = layers.rms_norm(_gain(block, "pre_feedforward_layernorm", shape.hidden))
        gated = layers.gated(normed, gate, up, Then.TANH_GEGLU)
        layers.add(gated, down, norm=_gain(block, "post_feedforward_layernorm", shape.hidden))

    def add_last_norm(self, layers: Layers) -> Rows:
        return layers.rms_norm(_gain(layers.tensors, "norm", self.shape.hidden))


def _gain(tensors: Tensors, name: str, width: int) -> Floats:
    """Gemma stores a norm's weights less 1."""
    return tensors.weight(name, width).astype(np.float32) + np.float32(1)
