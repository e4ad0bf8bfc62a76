from functools import reduce
from types import SimpleNamespace

import pytest

from partywall.core.errors import SetupError
from partywall.vllm_plugin.flags import flags_for
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover
from partywall.vllm_plugin.support import (
    WORKER_EXTENSION,
    check_setup,
    check_version,
    group_kinds,
    is_tested,
    reporting_refusals,
)


def with_spec(name, **fields):
    return SimpleNamespace(kv_cache_spec=type(name, (), fields)())


def with_manager(name, cacheable=True, replay=0):
    return SimpleNamespace(
        manager_cls=type(name, (), {}), prefix_cacheable=cacheable, prefix_replay_tokens=replay
    )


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
        scheduler_config=SimpleNamespace(),
        attention_config=SimpleNamespace(hisparse_config=None),
        aux_output_config=SimpleNamespace(enabled=False),
        kv_transfer_config=None,
        ec_transfer_config=None,
        kv_events_config=None,
        speculative_config=None,
        lora_config=None,
    )
    check_setup(config)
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
        ("aux_output_config.enabled", True, "auxiliary outputs"),
        ("attention_config.hisparse_config", object(), "HiSparse"),
        ("scheduler_config.cache_aware_admission_window", 4, "reorders requests"),
        ("parallel_config.data_parallel_size", 2, "data parallelism"),
        ("parallel_config.worker_extension_cls", "", "zero pages"),
        ("cache_config.enable_prefix_caching", False, "prefix caching"),
    ],
)
def test_an_untested_setting_is_refused_by_name(config, setting, value, named):
    *sections, name = setting.split(".")
    setattr(reduce(getattr, sections, config), name, value)
    with pytest.raises(SetupError, match=named):
        check_setup(config)


def test_groups_are_known_in_both_of_vllms_forms():
    specs = [with_spec(name) for name in ("MLAAttentionSpec", "SlidingWindowSpec", "MambaSpec")]
    managers = [with_manager(f"{name}Manager") for name in ("FullAttention", "SlidingWindow", "Mamba")]
    assert group_kinds(specs) == group_kinds(managers) == ["full", "window", "state"]


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        ([], "none"),
        ([with_spec("FullAttentionSpec"), with_spec("CircularBufferSpec")], "CircularBufferSpec"),
        ([with_spec("FullAttentionSpec", non_causal=True)], "non-causal FullAttentionSpec"),
        ([with_manager("RSWAManager")], "RSWAManager"),
        ([with_manager("SlidingWindowManager", replay=128)], "replayed SlidingWindowManager"),
        ([with_manager("SlidingWindowManager", cacheable=False)], "replayed SlidingWindowManager"),
    ],
)
def test_other_kinds_of_attention_are_refused_by_name(groups, named):
    with pytest.raises(SetupError, match=rf"kind of attention \({named}\)"):
        group_kinds(groups)


@pytest.mark.parametrize(
    ("version", "tested"),
    [("0.32.0+cu130", True), ("0.36.0", True), ("0.32.1", False), ("0.37.0rc1", False), ("1.0", False)],
)
def test_a_newer_release_is_let_through_to_its_rehearsal(version, tested):
    check_version(version)
    assert is_tested(version) == tested


@pytest.mark.parametrize("version", ["0.31.9", "0.4.0", "dev"])
def test_an_older_release_is_refused(version):
    with pytest.raises(SetupError, match=f"needs vLLM 0.32.0 or newer, and this is {version}"):
        check_version(version)


@pytest.mark.parametrize(("version", "raised"), [("0.99.0", SetupError), ("0.36.0", ImportError)])
def test_a_failure_is_blamed_only_on_an_untested_release(version, raised, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    with pytest.raises(raised, match="no AsyncScheduler"), reporting_refusals():
        raise ImportError("no AsyncScheduler")
    assert ("vLLM 0.99.0 differs" in str(Handover(tmp_path).refusal())) == (raised is SetupError)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("Llama", ""),
        ("DeepseekV3", ""),
        ("GptOss", "--disable-hybrid-kv-cache-manager"),
        ("Gemma3", "--disable-hybrid-kv-cache-manager --language-model-only"),
        ("Llama4", "--disable-hybrid-kv-cache-manager --language-model-only"),
        ("Qwen3_5", "--language-model-only"),
        ("Qwen3Next", ""),
    ],
)
def test_each_family_gets_the_flags_that_it_needs(family, flags):
    import transformers

    config = getattr(transformers, f"{family}Config")().to_dict()
    assert flags_for(config | config.get("text_config", {}), "0.32.0") == flags.split()


@pytest.mark.parametrize("states", [{"mamba_d_state": 16}, {"layer_types": ["conv", "sliding_attention"]}])
def test_a_hybrid_with_a_window_keeps_its_groups(states):
    assert flags_for({"sliding_window": 512, **states}, "0.32.0") == []


@pytest.mark.parametrize(("version", "one_group"), [("0.33.0", False), ("0.34.0+cpu", True)])
def test_layers_that_borrow_keys_keep_their_groups_where_vllm_needs_that(version, one_group):
    assert bool(flags_for({"sliding_window": 512, "num_kv_shared_layers": 2}, version)) == one_group
