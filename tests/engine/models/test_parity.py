"""Logprobs against Transformers in float32."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

from partywall.engine.kernels.formats import FORMATS
from tests.support.decoders import VOCABULARY, write_decoder
from tests.support.embedded import embedded, generate
from tests.support.encoders import edit_json
from tests.support.server import CHAT_MODEL

TOLERANCES = {"int16": 0.02, "float32": 1e-3}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


SHORT = {"factor": 4.0, "original_max_position_embeddings": 128}
GRANITE = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
PHI4_MINI = {
    "family": "Phi3",
    "hidden_size": 96,
    "head_dim": 16,
    "tie_word_embeddings": True,
    **rope(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1, 1, 1.2, 1.4, 2, 3],
        long_factor=[1, 2, 4, 8, 9, 9],
    ),
}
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
    "gemma3": {
        "family": "Gemma3",
        "dtype": "bfloat16",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 37,
        "query_pre_attn_scalar": 12,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "phi3, window": {"family": "Phi3", "sliding_window": 37},
    "phi4-mini": PHI4_MINI | {"original_max_position_embeddings": 400},
    "granite": {"family": "Granite", "attention_bias": True, "mlp_bias": True, **GRANITE},
    "granite 4": {
        "family": "GraniteMoeHybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 70,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
        "tie_word_embeddings": True,
        **GRANITE,
    },
    "smollm3": {"family": "SmolLM3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
}


def harbour_prompt(source):
    text = " ".join(
        f"On day {day} the harbour froze, and {day * 7} ships waited for the thaw." for day in range(16)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
        "input_ids"
    ]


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


async def test_longrope_passes_its_short_window_only_when_told(tmp_path):
    reference = write_decoder(tmp_path, **PHI4_MINI, original_max_position_embeddings=128)
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=300).tolist()
    async with embedded(tmp_path) as backend:
        assert backend.capacity.max_model_len == 128
    async with embedded(tmp_path, max_model_len=400) as backend:
        assert await largest_error(backend, reference, prompt) < TOLERANCES["int16"]


@pytest.mark.parametrize(
    ("name", "older"),
    [
        (
            "gemma3",
            {
                "rope_theta": 5000.0,
                "rope_local_base_freq": 300.0,
                "rope_scaling": {"rope_type": "linear", "factor": 4.0},
                "sliding_window_pattern": 2,
            },
        ),
        (
            "phi4-mini",
            {
                "rope_theta": 5000.0,
                "partial_rotary_factor": 0.75,
                "auto_map": {"AutoConfig": "a.B"},
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1, 1, 1.2, 1.4, 2, 3],
                    "long_factor": [9] * 6,
                },
            },
        ),
        ("smollm3", {"rope_theta": 2e6, "no_rope_layers": None, "no_rope_layer_interval": 2}),
    ],
)
async def test_a_config_as_older_releases_of_transformers_wrote_it(tmp_path, name, older):
    reference = write_decoder(tmp_path, **CHECKPOINTS[name])
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **older)
    async with embedded(tmp_path) as backend:
        assert await largest_error(backend, reference, list(range(100))) < TOLERANCES["int16"]


@pytest.mark.parametrize("name", ["gemma3", "phi4-mini", "granite", "smollm3"])
async def test_a_family_keeps_its_bits_in_a_batch_and_from_the_cache(tmp_path, name):
    write_decoder(tmp_path, **CHECKPOINTS[name])
    prompts = [np.random.default_rng(size).integers(VOCABULARY, size=size).tolist() for size in (200, 7, 150)]
    for quantize in FORMATS:
        async with embedded(tmp_path, quantize=quantize) as backend:
            alone = [await generate(backend, prompt) for prompt in prompts]
            together = await asyncio.gather(
                *(generate(backend, each, scope=scope) for scope in "ab" for each in prompts)
            )
        assert together == alone * 2
        assert (together[0].cached, together[3].cached) == (192, 0)


@pytest.mark.soak
@pytest.mark.parametrize(
    "source",
    ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"],
)
async def test_larger_trained_models(source):
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    async with embedded(source, max_model_len=1024, kv_cache_tokens=2048) as backend:
        error = await largest_error(backend, reference, harbour_prompt(source))
    print(f"largest error of {source}: {error:.1e}")
    assert error < TOLERANCES["int16"]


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
    async with embedded(CHAT_MODEL, **settings) as backend:
        error = await largest_error(backend, reference, harbour_prompt(CHAT_MODEL))
    print(f"largest error with {settings}: {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize(("quantize", "tolerance"), [("int16", 0.002), ("int8", 0.1), ("int4", 0.4)])
@pytest.mark.parametrize("kv_dtype", TOLERANCES)
async def test_a_format_stays_near_the_stored_weights(tmp_path, quantize, tolerance, kv_dtype):
    reference = write_decoder(tmp_path, tie_word_embeddings=True, initializer_range=0.05)
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=100).tolist()
    async with embedded(tmp_path, quantize=quantize, kv_cache_dtype=kv_dtype) as backend:
        assert tolerance / 20 < await largest_error(backend, reference, prompt) < tolerance
