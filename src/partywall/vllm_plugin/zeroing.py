"""Importing this makes vLLM zero each block that it hands out, as it already does for Mamba models.

vLLM has no setting for that, and both the scheduler and the workers must know: a GPU worker that doesn't
skips the blocks that it is told to zero.
"""

from vllm.v1.kv_cache_interface import KVCacheConfig

KVCacheConfig.needs_kv_cache_zeroing = property(lambda _: True)


class Zeroing:
    """Naming this as the worker extension makes each worker import the module before it has a cache."""
