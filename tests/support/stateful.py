"""Tiny random checkpoints of models whose cache can't resume a prompt just anywhere."""

import shutil

from partywall.checkpoint.hub import find_checkpoint
from tests.support.decoders import QWEN3_NEXT
from tests.support.server import CHAT_MODEL

_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILIES = {
    # As gpt-oss: every other layer sees only the last 128 tokens.
    "sliding": (
        "Gemma3Text",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128},
    ),
    "hybrid": ("Qwen3Next", QWEN3_NEXT),
}


def write_stateful(folder, kind):
    import torch
    import transformers

    family, settings = _FAMILIES[kind]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**_SIZES | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_checkpoint(CHAT_MODEL, weights=False).folder / name, folder)
    return folder
