"""What can't be run exactly stops start-up, by name."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from partywall.core.errors import SetupError
from tests.support.embedded import embedded, generate

MAMBA = {"layer_types": ["mamba"] * 2, "num_local_experts": 0}


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "model")


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


async def refusal(folder, **settings):
    with pytest.raises(SetupError) as caught:
        async with embedded(folder, **settings):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"architectures": ["Gemma3ForConditionalGeneration"]}, "Gemma3ForConditionalGeneration"),
        ({"architectures": ["Gemma3ForCausalLM"], "use_bidirectional_attention": True}, "both directions"),
        ({"architectures": ["Gemma3ForCausalLM"], "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"architectures": ["GraniteMoeHybridForCausalLM"], "num_local_experts": 4}, "num_local_experts"),
        ({"architectures": ["GraniteMoeHybridForCausalLM"], **MAMBA}, "mamba"),
        ({"architectures": ["SmolLM3ForCausalLM"], "use_sliding_window": True}, "use_sliding_window"),
        ({"architectures": ["Phi3ForCausalLM"], "rope_scaling": {"type": "su"}}, "lacks long_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "short_factor": 1}}, "short_factor"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight is surplus"),
        ({"intermediate_size": 100}, "gate_proj.weight is (131, 84)"),
    ],
)
async def test_a_config_that_is_not_supported(folder, changes, named):
    change_config(folder, **changes)
    message = await refusal(folder)
    assert named in message
    assert "`upstream`" in message


async def test_a_tensor_in_another_precision(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": np.ones(84, np.int8)}, folder / "model.safetensors")
    assert "model.norm.weight is stored as I8" in await refusal(folder)


async def test_a_file_cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "fetch the file again" in await refusal(folder)


async def test_older_rope_settings_mean_the_same(folder):
    results = []
    for spelling in (
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0}},
        {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 900.0},
    ):
        change_config(folder, **spelling)
        async with embedded(folder) as backend:
            results.append(await generate(backend, list(range(50))))
    assert results[0] == results[1]


async def test_a_pool_that_cannot_hold_the_window_beside_its_prefixes(folder):
    message = await refusal(folder, kv_cache_tokens=512, shared_prefixes=[{"tokens": [5] * 40}])
    assert "512 tokens can't hold the window of 512 tokens beside 32" in message
    assert "raise kv_cache_tokens to at least 544, or lower max_model_len to 480" in message


async def test_a_pool_larger_than_memory(folder):
    assert "lower kv_cache_tokens" in await refusal(folder, kv_cache_tokens=10**12)


async def test_a_window_beyond_the_models_own(folder):
    assert "beyond the model's own window of 512" in await refusal(folder, max_model_len=513)


async def test_a_prefix_that_fills_the_window(folder):
    assert "shared_prefixes[0] has 512 tokens" in await refusal(
        folder, shared_prefixes=[{"tokens": [5] * 512}]
    )


async def test_yarn_reaches_beyond_the_stated_window_when_asked(folder):
    change_config(folder, rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 512})
    async with embedded(folder, max_model_len=2048) as backend:
        assert len((await generate(backend, [5] * 2044)).ids) == 4
    assert "window of 2048" in await refusal(folder, max_model_len=2049)


async def test_a_default_window_leaves_room_for_a_cache(folder, monkeypatch, caplog):
    change_config(folder, max_position_embeddings=131072)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=30_000_000))
    async with embedded(folder) as backend:
        assert backend.capacity.max_model_len == 4096
        assert "a window of 4096 tokens, not its full 131072" in caplog.text
        assert [(await generate(backend, [5] * 400, 1)).cached for _ in range(2)] == [0, 384]
    assert "lower kv_cache_tokens and max_model_len" in await refusal(folder, max_model_len=131072)
