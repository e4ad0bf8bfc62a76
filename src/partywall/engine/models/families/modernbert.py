"""ModernBERT: an encoder with local and global layers, rotary positions, and a norm before each branch."""

import numpy as np

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.linear import Then
from partywall.engine.kernels.memory import Rows
from partywall.engine.models.family import Embed, Family
from partywall.engine.models.head import ACTIVATIONS, Head
from partywall.engine.models.layers import Layers
from partywall.engine.models.rope import Rope, stated_rope_of
from partywall.engine.models.settings import GLOBAL, LOCAL
from partywall.engine.models.weights import Dense, Tensors

_GATES = {"gelu": Then.GEGLU, "silu": Then.SWIGLU, "gelu_pytorch_tanh": Then.TANH_GEGLU}


class ModernBert(Family):
    defaults = {
        "norm_eps": 1e-5,
        "hidden_activation": "gelu",
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
    }
    only = {"is_causal": False}
    epsilon_key = "norm_eps"
    words = "embeddings.tok_embeddings.weight"
    unused = ("head.*", "decoder.*")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = self.settings
        self._gate = _GATES[settings.one_of("hidden_activation", _GATES)]
        self._kinds = settings.layer_types(
            lambda layer: layer % settings.size("global_attn_every_n_layers") > 0
        )
        self._reach = {GLOBAL: None, LOCAL: settings.size("local_attention") // 2}
        self._ropes = {
            kind: Rope(
                settings,
                stated_rope_of(settings, kind, is_scaled=True),
                dims=self.shape.head_dim,
                theta_key=key,
            )
            for kind, key in ((GLOBAL, "global_rope_theta"), (LOCAL, "local_rope_theta"))
        }
        if checkpoint.architecture.endswith("ForSequenceClassification"):
            settings.one_of("classifier_pooling", ["cls", "mean"])
            settings.one_of("classifier_activation", ACTIVATIONS)

    def add_embeddings(self, layers: Layers) -> Embed:
        words = layers.tensors.weight("embeddings.tok_embeddings", self.shape.vocab_size, self.shape.hidden)
        layers.layer_norm(self._take_norm(layers.tensors, "embeddings.norm"), in_place=True)
        return lambda tokens: words[tokens.ids].astype(np.float32, copy=False)

    def add_layer(self, layers: Layers, index: int) -> None:
        shape, block, kind = self.shape, layers.tensors.under(f"layers.{index}"), self._kinds[index]
        attention_bias, mlp_bias = (
            bool(self.settings.get("attention_bias")),
            bool(self.settings.get("mlp_bias")),
        )

        # The first layer's input is normed already.
        normed = layers.layer_norm(self._take_norm(block, "attn_norm")) if index else layers.x
        layers.project(normed, block.dense("attn.Wqkv", 3 * shape.queries, shape.hidden, bias=attention_bias))
        layers.rotate(self._ropes[kind])
        attended = layers.attend(reach=self._reach[kind])
        layers.add(attended, block.dense("attn.Wo", shape.hidden, shape.queries, bias=attention_bias))

        gate, up = block.dense("mlp.Wi", 2 * shape.intermediate, shape.hidden, bias=mlp_bias).halves()
        gated = layers.gated(layers.layer_norm(self._take_norm(block, "mlp_norm")), gate, up, self._gate)
        layers.add(gated, block.dense("mlp.Wo", shape.hidden, shape.intermediate, bias=mlp_bias))

    def add_last_norm(self, layers: Layers) -> Rows:
        return layers.layer_norm(self._take_norm(layers.tensors, "final_norm"))

    def add_classifier(self, head: Head, tensors: Tensors, labels: int) -> None:
        settings, hidden = self.settings, self.shape.hidden
        head.pool(settings.get("classifier_pooling"))
        dense = tensors.root.dense("head.dense", hidden, hidden, bias=bool(settings.get("classifier_bias")))
        head.dense(dense, settings.get("classifier_activation"))
        head.layer_norm(self._take_norm(tensors.root, "head.norm"), self.shape.norm_epsilon)
        head.dense(tensors.root.dense("classifier", labels, hidden))

    def _take_norm(self, tensors: Tensors, name: str) -> Dense:
        return tensors.norm(name, self.shape.hidden, bias=bool(self.settings.get("norm_bias")))
