"""MPNet: RoBERTa that also adds to each score a learned bias for the key's distance, as T5 does."""

import numpy as np

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.bert import LayerNames
from partywall.engine.models.families.roberta import Roberta
from partywall.engine.models.family import Embed
from partywall.engine.models.layers import Layers

_BUCKETS = 32  # half for keys before the query, and half for those after it


class MPNet(Roberta):
    only = Roberta.only | {"relative_attention_num_buckets": _BUCKETS, "pad_token_id": 1}
    names = LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.segments = None

    def add_embeddings(self, layers: Layers) -> Embed:
        learned = layers.tensors.weight("encoder.relative_attention_bias", _BUCKETS, self.shape.heads)
        buckets = [_bucket(distance) for distance in range(-layers.max_len, layers.max_len + 1)]
        self.score_biases = np.ascontiguousarray(learned[buckets].T, np.float32)
        return super().add_embeddings(layers)


def _bucket(distance: int) -> int:
    """Each distance under 8 has its own. From there on, each doubling has two."""
    size = abs(distance)
    on_its_side = size if size < 8 else min(7 + (size**2 // 64).bit_length(), _BUCKETS // 2 - 1)
    return on_its_side + (_BUCKETS // 2 if distance > 0 else 0)
