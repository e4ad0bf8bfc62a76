"""What the plug-in has been tested with. It leans on vLLM's internals, so it refuses the rest."""

from typing import Any

from partywall.core.errors import SetupError

TESTED_VERSION = "0.32.0"
SCHEDULER = "partywall.vllm_plugin.scheduler.TenantScheduler"
WORKER_EXTENSION = "partywall.vllm_plugin.zeroing.Zeroing"


def check_version(version: str) -> None:
    if version.partition("+")[0] != TESTED_VERSION:  # builds add a label, such as +cpu
        raise SetupError(f"the plug-in was not tested with vLLM {version}: install vllm=={TESTED_VERSION}")


def check_setup(config: Any, cache_specs: list[Any]) -> None:
    """`config` is vLLM's VllmConfig, and `cache_specs` has the spec of each of its KV cache groups."""
    model, parallel = config.model_config, config.parallel_config
    untested = [
        (
            model.runner_type != "generate" or model.is_diffusion,
            "this kind of model",
            "use plain vLLM for it",
        ),
        (model.supports_multimodal_inputs, "media input", "pass --language-model-only"),
        (not _is_ordinary(cache_specs), "this model's kind of attention", "use plain vLLM for it"),
        (config.kv_transfer_config, "a KV connector", "drop --kv-transfer-config and --kv-offloading-size"),
        (config.ec_transfer_config, "an encoder cache connector", "drop --ec-transfer-config"),
        (config.kv_events_config, "KV events, which publish prompts", "drop --kv-events-config"),
        (config.speculative_config, "speculative decoding", "drop --speculative-config"),
        (config.lora_config, "LoRA adapters", "drop --enable-lora"),
        (model.enable_prompt_embeds, "prompt embeddings", "drop --enable-prompt-embeds"),
        (model.enable_sleep_mode, "sleep mode", "drop --enable-sleep-mode"),
        (parallel.data_parallel_size > 1, "data parallelism", "run several replicas"),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism", "drop --pipeline-parallel-size"),
        (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1,
            "context parallelism",
            "drop its flags",
        ),
        (not config.cache_config.enable_prefix_caching, "prefix caching off", "pass --enable-prefix-caching"),
        (
            parallel.worker_extension_cls != WORKER_EXTENSION,
            "workers that don't zero pages",
            "start vLLM with `partywall vllm`",
        ),
    ]
    for applies, what, fix in untested:
        if applies:
            raise SetupError(f"the plug-in does not support {what}: {fix}")


def _is_ordinary(cache_specs: list[Any]) -> bool:
    """One kind of page, which every later token attends to. Subclasses of the spec are other kinds."""
    return [type(spec).__name__ for spec in cache_specs] == ["FullAttentionSpec"] and not any(
        spec.sliding_window or spec.attention_chunk_size or spec.non_causal for spec in cache_specs
    )
