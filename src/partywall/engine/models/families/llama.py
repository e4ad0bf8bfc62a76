"""Llama, of which the other decoders are variations: RMS norms, rotary positions and a gated MLP."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.linear import Then
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.memory import Rows
from partywall.engine.models.family import Embed, Family
from partywall.engine.models.layers import Layers
from partywall.engine.models.rope import Rope, stated_rope
from partywall.engine.models.settings import GLOBAL
from partywall.engine.models.weights import Dense, Tensors


class Llama(Family):
    defaults = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    only = {
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "is_causal": True,
        "dual_chunk_attention_config": None,
    }
    epsilon_key = "rms_norm_eps"
    words = "embed_tokens.weight"
    unused = ("*rotary_emb.inv_freq",)
    is_causal = True

    embedding_factor = residual_factor = logit_factor = 1.0
    score_scale: float | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.qkv_bias = self.output_bias = bool(self.settings.get("attention_bias"))
        self.mlp_bias = bool(self.settings.get("mlp_bias"))
        self.sliding_windows = self.read_windows()
        self.rope = self.read_rope()
        self.default_window = self.rope.short_window

    def read_windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        return [None for _ in self.settings.layer_types(known=[GLOBAL])]

    def read_rope(self) -> Rope:
        return Rope(
            self.settings, stated_rope(self.settings), dims=self.shape.head_dim, theta_key="rope_theta"
        )

    def add_embeddings(self, layers: Layers) -> Embed:
        words = layers.vocabulary(
            layers.tensors.weight("embed_tokens", self.shape.vocab_size, self.shape.hidden)
        )
        self._words, factor = words, np.float32(self.embedding_factor)
        return lambda tokens: words.rows(tokens.ids) * factor

    def add_layer(self, layers: Layers, index: int) -> None:
        shape, block = self.shape, layers.tensors.under(f"layers.{index}")
        attention, window = block.under("self_attn"), self.sliding_windows[index]

        layers.project(
            layers.rms_norm(block.weight("input_layernorm", shape.hidden)), self.take_qkv(attention)
        )
        self.add_positions(layers, attention, index)
        attended = layers.attend(reach=window and window - 1, score_scale=self.score_scale)
        output = attention.dense("o_proj", shape.hidden, shape.queries, bias=self.output_bias)
        layers.add(attended, output, factor=self.residual_factor)

        gate, up, down = self.take_mlp(block)
        normed = layers.rms_norm(block.weight("post_attention_layernorm", shape.hidden))
        layers.add(layers.gated(normed, gate, up, Then.SWIGLU), down, factor=self.residual_factor)

    def add_positions(self, layers: Layers, attention: Tensors, index: int) -> None:
        """All that happens to queries and keys between their projection and attention."""
        layers.rotate(self.rope)

    def take_qkv(self, attention: Tensors) -> Dense:
        parts = zip("qkv", self.shape.qkv_widths, strict=True)
        return Dense.join(
            [
                attention.dense(f"{part}_proj", width, self.shape.hidden, bias=self.qkv_bias)
                for part, width in parts
            ]
        )

    def take_mlp(self, block: Tensors) -> tuple[Dense, Dense, Dense]:
        """Gate, up and down."""
        hidden, intermediate = self.shape.hidden, self.shape.intermediate
        return (
            block.dense("mlp.gate_proj", intermediate, hidden, bias=self.mlp_bias),
            block.dense("mlp.up_proj", intermediate, hidden, bias=self.mlp_bias),
            block.dense("mlp.down_proj", hidden, intermediate, bias=self.mlp_bias),
        )

    def add_last_norm(self, layers: Layers) -> Rows:
        return layers.rms_norm(layers.tensors.weight("norm", self.shape.hidden))

    def add_logits(self, layers: Layers, states: Rows) -> Rows:
        layers.scale(states, self.logit_factor)
        if self._is_tied(layers.tensors):
            return layers.logits(states, self._words)
        return layers.logits(states, layers.vocabulary(self._output_layer(layers.tensors)))

    def output_rows(self, tensors: Tensors, ids: list[int]) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self._output_layer(tensors)[ids].astype(np.float32)
        return rows * np.float32(self.logit_factor)

    def word_bits(self, weight_format: type[Matrix]) -> float | None:
        return weight_format.for_vocabulary().bits

    def _output_layer(self, tensors: Tensors) -> NDArray[Any]:
        module, name = (tensors, "embed_tokens") if self._is_tied(tensors) else (tensors.root, "lm_head")
        return module.weight(name, self.shape.vocab_size, self.shape.hidden)

    def _is_tied(self, tensors: Tensors) -> bool:
        """Like Transformers, trust an output layer that is stored over a config that calls it tied."""
        return bool(self.settings.get("tie_word_embeddings")) and "lm_head.weight" not in tensors.root
