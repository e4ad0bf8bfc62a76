"""The window and the pool of a decoder whose config leaves them to the memory that is free."""

import logging

from partywall.config.models import ModelConfig
from partywall.core.partition import Partition
from partywall.engine.kernels.paged import PAGE_TOKENS, KVLayout
from partywall.engine.models.family import Family
from partywall.engine.resources import MemoryBudget

log = logging.getLogger(__name__)

DEFAULT_POOL_TOKENS = 2**18

_WINDOWS_IN_A_POOL = 4  # two at work, and two retained
_SHORTEST_DEFAULT_WINDOW = 2048


def exact_window(config: ModelConfig, family: Family, stated: int) -> int:
    """Past its short window, LongRoPE turns every position otherwise. That is for the operator to choose."""
    short = family.default_window
    if short is None or stated <= short:
        return stated
    if config.max_model_len:
        log.warning(
            "%s uses its long-context frequencies for short prompts too, since max_model_len is over %d",
            *(config.name, short),
        )
        return stated
    log.warning(
        "%s serves a window of %d tokens, not its full %d, which would change short prompts' results: "
        "set max_model_len to choose",
        *(config.name, short, stated),
    )
    return short


def window_that_fits(config: ModelConfig, stated: int, layout: KVLayout, memory: MemoryBudget) -> int:
    """Many checkpoints state a window of which a default pool would hold one, and so cache nothing."""
    fits = _affordable_tokens(layout, memory) // _WINDOWS_IN_A_POOL
    if config.kv_cache_tokens or config.max_model_len or stated <= max(fits, _SHORTEST_DEFAULT_WINDOW):
        return stated
    window: int = max(2 ** fits.bit_length() // 2, _SHORTEST_DEFAULT_WINDOW)
    log.warning(
        "%s serves a window of %d tokens, not its full %d, to fit the memory: set max_model_len to choose",
        *(config.name, window, stated),
    )
    return window


def plan_pool(
    config: ModelConfig, layout: KVLayout, memory: MemoryBudget, *, window: int, pinned: int
) -> Partition:
    """By default up to half of the free memory, and never less than one window."""
    wanted = max(DEFAULT_POOL_TOKENS, 2 * _WINDOWS_IN_A_POOL * window)
    default = max(min(_affordable_tokens(layout, memory), wanted), window + (pinned + 1) * PAGE_TOKENS)
    tokens = config.kv_cache_tokens or default
    partition = Partition.plan(
        pool_tokens=tokens,
        window=window,
        pinned=pinned,
        page_size=PAGE_TOKENS,
        working_share=config.working_share,
    )
    if partition.retained < partition.context:
        log.warning(
            "%s keeps only %d tokens for reuse, less than one window: "
            "raise kv_cache_tokens or lower max_model_len",
            *(config.name, partition.retained * PAGE_TOKENS),
        )
    return partition


def _affordable_tokens(layout: KVLayout, memory: MemoryBudget) -> int:
    return memory.left // 2 // layout.token_bytes
