"""What a decoder's config.json means. A setting that changes the arithmetic is honoured or refused."""

from dataclasses import dataclass
from typing import Any, Self

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.attention.scratch import MAX_HEAD_DIM, MAX_QUERIES
from partywall.engine.models import rope
from partywall.engine.models.weights import unsupported

# Each architecture, with what Transformers assumes where its config is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": 4096, "num_key_value_heads": 8},
    "Qwen2ForCausalLM": {"sliding_window": 4096, "max_window_layers": 28},
    "Qwen3ForCausalLM": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
}
_ONLY_VALUES = {
    "hidden_act": "silu",
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    "auto_map": None,  # the model has code of its own
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # of each layer
    norm_epsilon: float
    rope: dict[str, Any]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        architecture = checkpoint.architecture
        if architecture not in _DEFAULTS:
            raise unsupported(checkpoint, f"its architecture is {architecture}")
        config = _DEFAULTS[architecture] | checkpoint.config
        for key, value in _ONLY_VALUES.items():
            if config.get(key) not in (None, value):
                raise unsupported(checkpoint, f"it sets {key} to {str(config[key])[:60]}")
        for key in (*_SIZES, "max_position_embeddings"):
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise unsupported(checkpoint, f"its config has no usable {key}")

        family = architecture.removesuffix("ForCausalLM")
        vocab_size, hidden, intermediate, _, heads = (config[key] for key in _SIZES)
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or hidden // heads
        if head_dim % 2 or head_dim > MAX_HEAD_DIM:
            raise unsupported(checkpoint, f"its head_dim is {head_dim}")
        if heads % kv_heads or heads // kv_heads > MAX_QUERIES:
            raise unsupported(checkpoint, f"its num_key_value_heads is {kv_heads}, for {heads} heads")
        attention_bias = family in ("Llama", "Qwen3") and bool(config.get("attention_bias"))
        return cls(
            *(vocab_size, hidden, intermediate, heads, kv_heads, head_dim),
            sliding_windows=_sliding_windows(checkpoint, config, family),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope=_rope(checkpoint, config),
            qkv_bias=attention_bias or family == "Qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "Llama" and bool(config.get("mlp_bias")),
            head_norms=family == "Qwen3",
            tied_embeddings=bool(config.get("tie_word_embeddings")),
        )


def _sliding_windows(checkpoint: Checkpoint, config: dict[str, Any], family: str) -> tuple[int | None, ...]:
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types")
    if family.startswith("Qwen"):
        window = config["sliding_window"] if config.get("use_sliding_window") else None
        if kinds is None:
            return tuple(window if layer >= config["max_window_layers"] else None for layer in layers)
        if len(kinds) == len(layers) and set(kinds) <= {"full_attention", "sliding_attention"}:
            return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    elif kinds is None:
        return (config["sliding_window"] if family == "Mistral" else None,) * len(layers)
    raise unsupported(checkpoint, f"its layer_types are {', '.join(sorted(set(kinds)))}")


def _rope(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {key: value for key, value in stated.items() if value is not None}
    older_name = given.pop("type", "default")
    kind = given.pop("rope_type", older_name)
    theta = given.pop("rope_theta", config.get("rope_theta", 10000.0))
    if kind not in rope.SETTINGS:
        raise unsupported(checkpoint, f"its rope_type is {kind}")
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    required, optional = rope.SETTINGS[kind]
    if missing := sorted(required - given.keys()):
        raise unsupported(checkpoint, f"its {kind} RoPE lacks {missing[0]}")
    if unknown := sorted(given.keys() - required - optional):
        raise unsupported(checkpoint, f"its {kind} RoPE sets {unknown[0]}")
    original = config.get("original_max_position_embeddings", config["max_position_embeddings"])
    return {"rope_type": kind, "rope_theta": theta, "original_max_position_embeddings": original, **given}
