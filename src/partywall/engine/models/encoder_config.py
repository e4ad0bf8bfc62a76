"""What an encoder's config.json means. A setting that changes the arithmetic is honoured or refused."""

from dataclasses import dataclass
from typing import Self

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.attention.scratch import MAX_HEAD_DIM
from partywall.engine.models.weights import unsupported
from partywall.text.pooling import ROBERTAS

_ONLY_VALUES = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # the model has code of its own
}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
)


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    positions: int
    segments: int
    norm_epsilon: float
    reads_segments: bool
    roberta_pad_id: int | None  # RoBERTa counts its positions from this id

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        if config.get("model_type") not in ("bert", *ROBERTAS):
            raise unsupported(checkpoint, f"its architecture is {checkpoint.architecture}")
        for key, value in _ONLY_VALUES.items():
            if config.get(key) not in (None, value):
                raise unsupported(checkpoint, f"it sets {key} to {str(config[key])[:60]}")
        for key in _SIZES:
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise unsupported(checkpoint, f"its config has no usable {key}")
        vocab_size, hidden, intermediate, layers, heads, positions = (config[key] for key in _SIZES)
        if hidden % heads or hidden // heads > MAX_HEAD_DIM:
            raise unsupported(checkpoint, f"its hidden_size is {hidden}, for {heads} heads")

        is_roberta, segments = config["model_type"] in ROBERTAS, config.get("type_vocab_size", 2)
        inputs = checkpoint.read_json("tokenizer_config.json").get("model_input_names", ["token_type_ids"])
        return cls(
            *(vocab_size, hidden, intermediate, layers, heads, positions, segments),
            norm_epsilon=config.get("layer_norm_eps", 1e-12),
            reads_segments=segments > 1 and not is_roberta and "token_type_ids" in inputs,
            roberta_pad_id=config.get("pad_token_id", 1) if is_roberta else None,
        )
