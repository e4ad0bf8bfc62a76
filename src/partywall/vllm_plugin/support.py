"""What the plug-in has been tested with. It leans on vLLM's internals, so it checks or refuses the rest."""

import importlib.metadata
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from partywall.core.errors import SetupError
from partywall.vllm_plugin.settings import Handover

TESTED_VERSIONS = ("0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")
SCHEDULER = "partywall.vllm_plugin.scheduler.TenantScheduler"
WORKER_EXTENSION = "partywall.vllm_plugin.zeroing.Zeroing"
INSTALL_ADVICE = f"install vllm=={TESTED_VERSIONS[-1]}"

GroupKind = Literal["full", "window", "state"]

# Up to 0.34 a cache group is known by its spec, and since then by its manager. A subclass is another kind.
_GROUP_KINDS: dict[str, GroupKind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "FullAttentionManager": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionSpec": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaSpec": "state",
    "MambaManager": "state",
}


def is_tested(version: str) -> bool:
    return version.partition("+")[0] in TESTED_VERSIONS  # builds add a label, such as +cpu


def check_version(version: str) -> None:
    """Refuses what is too old. The scheduler rehearses on any other release that was not tested."""
    if release_of(version) < release_of(TESTED_VERSIONS[0]):
        raise SetupError(
            f"the plug-in needs vLLM {TESTED_VERSIONS[0]} or newer, and this is {version}: {INSTALL_ADVICE}"
        )


def release_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def differs(version: str, how: str) -> SetupError:
    return SetupError(
        f"vLLM {version} differs from the releases that the plug-in knows ({how}): {INSTALL_ADVICE}"
    )


@contextmanager
def reporting_refusals() -> Iterator[None]:
    """Leaves the launcher one line to print. On an untested release, any failure is a refusal of it."""
    try:
        yield
    except SetupError as error:
        Handover.from_environment().refuse(error)
        raise
    except Exception as error:
        version = importlib.metadata.version("vllm")
        if is_tested(version):
            raise
        refusal = differs(version, f"{type(error).__name__}: {error}")
        Handover.from_environment().refuse(refusal)
        raise refusal from error


def check_setup(config: Any) -> None:
    """`config` is vLLM's VllmConfig."""
    model, parallel = config.model_config, config.parallel_config
    untested = [
        (
            model.runner_type != "generate" or model.is_diffusion,
            "this kind of model",
            "use plain vLLM for it",
        ),
        (model.supports_multimodal_inputs, "media input", "pass --language-model-only"),
        (config.kv_transfer_config, "a KV connector", "drop --kv-transfer-config and --kv-offloading-size"),
        (config.ec_transfer_config, "an encoder cache connector", "drop --ec-transfer-config"),
        (config.kv_events_config, "KV events, which publish prompts", "drop --kv-events-config"),
        (config.aux_output_config.enabled, "stored auxiliary outputs", "drop --enable-return-routed-experts"),
        (config.attention_config.hisparse_config, "HiSparse", "drop it from --attention-config"),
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
        (
            getattr(config.scheduler_config, "cache_aware_admission_window", 0),  # not in the first releases
            "admission that reorders requests by their hits",
            "drop --cache-aware-admission-window",
        ),
        (
            not config.cache_config.enable_prefix_caching,
            "prefix caching off",
            "pass --enable-prefix-caching, or use plain vLLM if it has none for this model",
        ),
        (
            parallel.worker_extension_cls != WORKER_EXTENSION,
            "workers that don't zero pages",
            "start vLLM with `partywall vllm`",
        ),
    ]
    for applies, what, fix in untested:
        if applies:
            raise SetupError(f"the plug-in does not support {what}: {fix}")


def group_kinds(groups: Sequence[Any]) -> list[GroupKind]:
    """Of vLLM's KV cache groups. Refuses a kind that the plug-in doesn't know."""
    names = [_group_name(group) for group in groups] or ["none"]
    for name in names:
        if name not in _GROUP_KINDS:
            raise SetupError(
                f"the plug-in does not support this model's kind of attention ({name}): use plain vLLM for it"
            )
    return [_GROUP_KINDS[name] for name in names]


def _group_name(group: Any) -> str:
    if hasattr(group, "manager_cls"):
        name: str = group.manager_cls.__name__
        # A replay computes part of a hit again, and would write to shared blocks.
        return name if group.prefix_cacheable and not group.prefix_replay_tokens else f"replayed {name}"
    name = type(group.kv_cache_spec).__name__
    return f"non-causal {name}" if getattr(group.kv_cache_spec, "non_causal", False) else name
