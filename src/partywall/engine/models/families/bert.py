"""BERT, of which most encoders are variations: learned positions, and a layer norm after each branch."""

from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partywall.checkpoint.hub import Checkpoint
from partywall.core.vectors import Floats
from partywall.engine.models.family import Embed, Family, TokenRows
from partywall.engine.models.head import Head
from partywall.engine.models.layers import Layers
from partywall.engine.models.weights import Dense, Tensors


class LayerNames(NamedTuple):
    """What a family calls the tensors of a BERT layer."""

    layer: str = "encoder.layer"
    qkv: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Bert(Family):
    defaults = {"layer_norm_eps": 1e-12, "type_vocab_size": 2}
    only = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    }
    epsilon_key = "layer_norm_eps"
    words = "embeddings.word_embeddings.weight"
    unused: ClassVar[tuple[str, ...]] = (
        "*embeddings.position_ids",
        "*embeddings.token_type_ids",
        "*pooler.dense.*",
        "cls.*",
        "lm_head.*",
    )

    names = LayerNames()
    score_biases: Floats | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.positions: int | None = self.settings.size("max_position_embeddings")  # None if none are learned
        self.segments = self.settings.optional_size("type_vocab_size")
        inputs = checkpoint.read_json("tokenizer_config.json").get("model_input_names", ["token_type_ids"])
        self.reads_segments = self.segments != 1 and "token_type_ids" in inputs

    def add_embeddings(self, layers: Layers) -> Embed:
        hidden, tables = self.shape.hidden, layers.tensors.under("embeddings")
        words = tables.weight("word_embeddings", self.shape.vocab_size, hidden)
        segments = tables.weight("token_type_embeddings", self.segments, hidden) if self.segments else None
        positions = tables.weight("position_embeddings", self.positions, hidden) if self.positions else None
        layers.layer_norm(self.take_embedding_norm(layers.tensors), in_place=True)

        def embed(tokens: TokenRows) -> Floats:
            states: Floats = words[tokens.ids].astype(np.float32, copy=False)
            if segments is not None:
                states += segments[tokens.segment_ids if self.reads_segments else 0]
            if positions is not None:
                states += positions[self.position_ids(tokens)]
            return states

        return embed

    def take_embedding_norm(self, tensors: Tensors) -> Dense:
        return tensors.norm("embeddings.LayerNorm", self.shape.hidden)

    def position_ids(self, tokens: TokenRows) -> NDArray[np.integer]:
        return tokens.positions

    def add_layer(self, layers: Layers, index: int) -> None:
        shape, names = self.shape, self.names
        block = layers.tensors.under(f"{names.layer}.{index}")

        layers.project(
            layers.x, Dense.join([block.dense(name, shape.queries, shape.hidden) for name in names.qkv])
        )
        layers.add(
            layers.attend(biases=self.score_biases), block.dense(names.output, shape.hidden, shape.queries)
        )
        layers.layer_norm(block.norm(names.attention_norm, shape.hidden), in_place=True)

        expanded = layers.gelu(layers.x, block.dense(names.up, shape.intermediate, shape.hidden))
        layers.add(expanded, block.dense(names.down, shape.hidden, shape.intermediate))
        layers.layer_norm(block.norm(names.mlp_norm, shape.hidden), in_place=True)

    def add_classifier(self, head: Head, tensors: Tensors, labels: int) -> None:
        head.pool("cls")
        head.dense(tensors.dense("pooler.dense", head.width, head.width), "tanh")
        head.dense(tensors.root.dense("classifier", labels, head.width))
