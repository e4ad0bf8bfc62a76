"""The warning that tenants' set allowances ask too much of a model's memory or disk."""

from collections.abc import Mapping, Sequence

from partywall.config.models import ModelConfig
from partywall.core.errors import SetupError
from partywall.core.partition import Partition, divide
from partywall.core.prefixes import COUNTED_PAGE_TOKENS as PAGE
from partywall.core.scope import TenantPolicy

# By the tenant's setting that divides it: what it is, and the config key that enlarges it.
_SPACES = {
    "cache_tokens": ("pool", "kv_cache_tokens"),
    "disk_tokens": ("disk cache", "the size of disk_cache"),
}


def retained_tokens(config: ModelConfig, *, pool: int, window: int, pinned: int) -> int | None:
    """What the embedded engine divides into allowances. None where allowances don't divide a pool here."""
    if config.upstream or config.eviction != "reserved":
        return None
    try:
        plan = Partition.plan(
            pool_tokens=pool,
            window=window,
            pinned=pinned // PAGE,
            page_size=PAGE,
            working_share=config.working_share,
        )
    except SetupError:  # there is no pool, or start-up will refuse it
        return None
    return plan.retained * PAGE


def allowance_warnings(
    model: str, spaces: Mapping[str, int], policies: Sequence[TenantPolicy]
) -> dict[str, str]:
    """`spaces` has the tokens that each setting divides. Warnings go by the setting and its total."""
    warnings = {}
    for setting, size in spaces.items():
        asked: dict[str, int | None] = {policy.name: getattr(policy, setting) for policy in policies}
        pages = {name: tokens and tokens // PAGE for name, tokens in asked.items()}
        given = divide(size // PAGE, pages)
        starved = sum(count is None and not given[name] for name, count in pages.items())
        cut = sum(given[name] < (count or 0) for name, count in pages.items())
        if (total := sum(filter(None, asked.values()))) and (starved or cut):
            space, remedy = _SPACES[setting]
            warnings[f"{setting}={total}"] = (
                f"{model}: the tenants' --{setting.replace('_', '-')} add up to {total}, and its {space} "
                f"has at most {size} tokens for allowances. Tenants on auto that get 0: {starved}. "
                f"Tenants that get less than was set: {cut}. Lower them, or raise {remedy}"
            )
    return warnings
