"""The flags of `vllm serve` that a checkpoint needs for the plug-in to keep the most promises."""

from collections.abc import Mapping
from typing import Any

from partywall.vllm_plugin.support import release_of

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_STATE_SETTINGS = ("mamba", "ssm", "linear_", "conv_")  # in the names of a recurrent layer's settings


def flags_for(config: Mapping[str, Any], version: str) -> list[str]:
    """`config` is the checkpoint's, with the language model's settings at the top."""
    flags = []
    # Before 0.34, a worker can't find the layers that borrow another's keys in a group of mixed layers.
    needs_groups = config.get("num_kv_shared_layers") and release_of(version) < [0, 34]
    if _has_windows(config) and not (_has_states(config) or needs_groups):
        # Puts all layers in one cache group. vLLM would fail to start a hybrid with it.
        flags.append("--disable-hybrid-kv-cache-manager")
    if config.get("vision_config") or config.get("audio_config"):
        flags.append("--language-model-only")  # a gateway sends token ids only
    return flags


def _has_windows(config: Mapping[str, Any]) -> bool:
    """A wrong no costs P2 and P4, which the replica then doesn't report."""
    return bool(config.get("sliding_window") or config.get("attention_chunk_size"))


def _has_states(config: Mapping[str, Any]) -> bool:
    if not set(config.get("layer_types") or ()) <= _ATTENTION_LAYERS:
        return True
    return any(part in name for name in config for part in _STATE_SETTINGS)
