"""The warning that tenants' set allowances have left too little of a model's pool."""

from collections.abc import Mapping, Sequence

from partywall.core.prefixes import COUNTED_PAGE_TOKENS
from partywall.core.scope import TenantPolicy


def allowances_set(policies: Sequence[TenantPolicy]) -> int:
    return sum(policy.cache_tokens or 0 for policy in policies)


def allowance_warning(model: str, policies: Sequence[TenantPolicy], given: Mapping[str, int]) -> str | None:
    """`given` has each tenant's allowance in the model's pool, in tokens."""
    known = [policy for policy in policies if policy.name in given]
    starved = sum(policy.cache_tokens is None and not given[policy.name] for policy in known)
    cut = sum((policy.cache_tokens or 0) - given[policy.name] >= COUNTED_PAGE_TOKENS for policy in known)
    if not allowances_set(known) or not (starved or cut):
        return None
    effects = [f"tenants on auto that get 0: {starved}"] * bool(starved)
    effects += [f"tenants that get less than was set: {cut}"] * bool(cut)
    return (
        f"{model}: the tenants' --cache-tokens add up to {allowances_set(known)}, and its pool has "
        f"{sum(given.values())} tokens for allowances ({'; '.join(effects)}). "
        "Lower them, or raise kv_cache_tokens"
    )
