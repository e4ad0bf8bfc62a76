"""Reads and adjusts vLLM's KV cache groups, which changed their form in 0.35."""

from copy import copy
from typing import Any

from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from partywall.core.partition import pages_for
from partywall.vllm_plugin.reduced import Geometry


def keeping_every_page(cache: Any) -> Any:
    """A copy of a cache config with one group, in which a page that leaves the window is not freed.

    vLLM's own flag for that passes over a model whose layers all have a window. Workers need no change: they
    apply the window themselves, and only find blocks where they would have found gaps.
    """
    group = copy(cache.kv_cache_groups[0])
    if hasattr(group, "manager_cls"):
        group.manager_config = FullAttentionManager.config()
    else:
        spec = group.kv_cache_spec
        group.kv_cache_spec = kv_cache_interface.FullAttentionSpec(
            block_size=spec.block_size,
            num_kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            dtype=spec.dtype,
        )
    cache = copy(cache)
    cache.kv_cache_groups = [group]
    return cache


def geometry_of(scheduler: Any) -> Geometry:
    manager, groups = scheduler.kv_cache_manager, scheduler.kv_cache_config.kv_cache_groups
    block_sizes = [group.block_size for group in manager.coordinator.single_type_managers]
    return Geometry(
        page_size=scheduler.block_size,
        key_size=scheduler.hash_block_size,
        blocks=manager.block_pool.get_num_free_blocks(),
        page_blocks=sum(scheduler.block_size // size for size in block_sizes),
        request_blocks=sum(_most_blocks(group, scheduler.vllm_config) for group in groups),
    )


def _most_blocks(group: Any, config: Any) -> int:
    """That one request holds at a time."""
    if hasattr(group, "manager_cls"):
        return int(group.max_allocated_blocks_per_request(config))
    spec = group.kv_cache_spec
    return pages_for(spec.max_memory_usage_bytes(config), spec.page_size_bytes)
