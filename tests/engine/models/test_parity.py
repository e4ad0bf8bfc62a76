"""Logprobs against Transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.decoders import VOCABULARY, write_decoder
from tests.support.embedded import embedded, generate
from tests.support.server import CHAT_MODEL

TOLERANCES = {"int16": 0.02, "float32": 1e-3}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


SHORT = {"factor": 4.0, "original_max_position_embeddings": 128}
CHECKPOINTS = {
    "llama": {},
    "llama, bfloat16, tied": {"dtype": "bfloat16", "tie_word_embeddings": True},
    "llama, float16, sharded": {"dtype": "float16", "shard_size": "100KB"},
    "llama, biases, no groups": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama, wide heads": {"head_dim": 96, "num_key_value_heads": 1},
    "linear": rope("linear", factor=4.0),
    "llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "yarn": rope("yarn", **SHORT),
    "yarn, tuned": rope(
        "yarn", beta_fast=8, beta_slow=2, mscale=1.0, mscale_all_dim=0.5, truncate=False, **SHORT
    ),
    "mistral": {"family": "Mistral", "sliding_window": None},
    "mistral, window": {"family": "Mistral", "sliding_window": 37},
    "qwen2": {"family": "Qwen2"},
    "qwen2, window": {
        "family": "Qwen2",
        "use_sliding_window": True,
        "sliding_window": 50,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "Qwen3", "dtype": "bfloat16"},
    "qwen3, yarn": {"family": "Qwen3", **rope("yarn", **SHORT)},
}


async def largest_error(backend, reference, prompt):
    """Over the chosen token and the five likeliest, at every position of the prompt and of 8 new tokens."""
    result = await generate(backend, prompt, 8, prompt_logprobs=True)
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + result.ids])).logits[0, :-1].log_softmax(-1).numpy()
    return max(
        abs(value - row[token])
        for row, logprob in zip(expected, result.prompt_logprobs + result.logprobs, strict=True)
        for token, value in [(logprob.token_id, logprob.value), *logprob.top]
    )


@pytest.mark.parametrize("name", CHECKPOINTS)
async def test_tiny_checkpoint(name, tmp_path):
    reference = write_decoder(tmp_path, **CHECKPOINTS[name])
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=300).tolist()
    for kv_dtype, tolerance in TOLERANCES.items():
        async with embedded(tmp_path, kv_cache_dtype=kv_dtype) as backend:
            assert await largest_error(backend, reference, prompt) < tolerance
    async with embedded(tmp_path, quantize="int16") as backend:
        assert await largest_error(backend, reference, prompt) < 0.03


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        *(({"kv_cache_dtype": name}, limit) for name, limit in TOLERANCES.items()),
        ({"quantize": "int16"}, 0.03),
    ],
    ids=str,
)
async def test_real_model(settings, tolerance):
    reference = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    text = " ".join(
        f"On day {day} the harbour froze, and {day * 7} ships waited for the thaw." for day in range(16)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    async with embedded(CHAT_MODEL, **settings) as backend:
        error = await largest_error(backend, reference, prompt["input_ids"])
    print(f"largest error with {settings}: {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize(("quantize", "tolerance"), [("int16", 0.002), ("int8", 0.1), ("int4", 0.4)])
@pytest.mark.parametrize("kv_dtype", TOLERANCES)
async def test_a_format_stays_near_the_stored_weights(tmp_path, quantize, tolerance, kv_dtype):
    reference = write_decoder(tmp_path, tie_word_embeddings=True, initializer_range=0.05)
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=100).tolist()
    async with embedded(tmp_path, quantize=quantize, kv_cache_dtype=kv_dtype) as backend:
        assert tolerance / 20 < await largest_error(backend, reference, prompt) < tolerance
