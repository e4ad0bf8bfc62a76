from functools import reduce
from types import SimpleNamespace

import pytest

from partywall.core.errors import SetupError
from partywall.vllm_plugin.support import WORKER_EXTENSION, check_setup, check_version


class FullAttentionSpec(SimpleNamespace):
    sliding_window = attention_chunk_size = None
    non_causal = False


class MLAAttentionSpec(FullAttentionSpec):
    pass


@pytest.fixture
def config():
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            runner_type="generate",
            is_diffusion=False,
            supports_multimodal_inputs=False,
            enable_prompt_embeds=False,
            enable_sleep_mode=False,
        ),
        parallel_config=SimpleNamespace(
            data_parallel_size=1,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            worker_extension_cls=WORKER_EXTENSION,
        ),
        cache_config=SimpleNamespace(enable_prefix_caching=True),
        kv_transfer_config=None,
        ec_transfer_config=None,
        kv_events_config=None,
        speculative_config=None,
        lora_config=None,
    )
    check_setup(config, [FullAttentionSpec()])
    return config


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("model_config.runner_type", "pooling", "kind of model"),
        ("model_config.supports_multimodal_inputs", True, "media"),
        ("model_config.enable_prompt_embeds", True, "embeddings"),
        ("kv_transfer_config", object(), "KV connector"),
        ("kv_events_config", object(), "KV events"),
        ("speculative_config", object(), "speculative"),
        ("lora_config", object(), "LoRA"),
        ("parallel_config.data_parallel_size", 2, "data parallelism"),
        ("parallel_config.worker_extension_cls", "", "zero pages"),
        ("cache_config.enable_prefix_caching", False, "prefix caching"),
    ],
)
def test_an_untested_setting_is_refused_by_name(config, setting, value, named):
    *sections, name = setting.split(".")
    setattr(reduce(getattr, sections, config), name, value)
    with pytest.raises(SetupError, match=named):
        check_setup(config, [FullAttentionSpec()])


@pytest.mark.parametrize(
    "specs", [[], [MLAAttentionSpec()], [FullAttentionSpec(sliding_window=8)], [FullAttentionSpec()] * 2]
)
def test_other_kinds_of_attention_are_refused(config, specs):
    with pytest.raises(SetupError, match="kind of attention"):
        check_setup(config, specs)


@pytest.mark.parametrize("version", ["0.32.1", "0.32.0rc1", "0.33.0+cpu"])
def test_only_the_tested_version_runs(version):
    check_version("0.32.0+cu130")
    with pytest.raises(SetupError, match=r"install vllm==0\.32\.0"):
        check_version(version)
