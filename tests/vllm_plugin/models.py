"""A tiny random checkpoint for each kind of cache, in sizes that vLLM's CPU kernels accept."""

from tests.support.decoders import QWEN3_NEXT, VOCABULARY, write_decoder

WINDOW = 2048
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.08,
}
_GEMMA_4 = {
    "sliding_window": 64,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
KINDS = {
    "full": ("Llama", {}),
    "sliding": (
        "Gemma2",
        {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "all-sliding": ("Mistral", {"sliding_window": 64}),
    "mixed-heads": ("Gemma4", _GEMMA_4),
    "borrowed-keys": ("Gemma4", _GEMMA_4 | {"num_kv_shared_layers": 2}),
    "mla": (
        "DeepseekV3",
        {
            "num_key_value_heads": 4,
            "head_dim": 64,
            "q_lora_rank": 128,
            "first_k_dense_replace": 2,
            "n_routed_experts": 8,
        },
    ),
    "hybrid": ("Qwen3Next", QWEN3_NEXT | {"head_dim": 128}),
}


def write_model(folder, kind):
    family, settings = KINDS[kind]
    write_decoder(folder, family, **_SIZES | settings)
    return folder
