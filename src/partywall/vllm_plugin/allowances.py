"""Which idle pages each tenant keeps, by what the salts of its requests say."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from partywall.core.retention import Eviction, Kept, Retention
from partywall.core.salt import Demand, Salt
from partywall.vllm_plugin.claims import BlockClaim

_VERIFICATION = "bff931ba4fba13bda24bc325"  # the tenant tag of every gateway's checks


class Allowances:
    """Each method returns the keys of the pages that must now be freed.

    A page is filed under the time of its last use and not of its expiry, so a new TTL holds for it too.
    """

    def __init__(self, pages: int, eviction: Eviction, page_size: int) -> None:
        self._pages = pages
        self._page_size = page_size
        self._retention: Retention[bytes] = Retention(pages, eviction)
        self._uses = count()
        self._demand = Demand(0, 0)
        self._requested: dict[str, int | None] = {}
        self._ttls: dict[str, float] = {}
        self._claims: dict[str, dict[BlockClaim, None]] = {}  # by tenant, oldest first

    def arrive(self, claim: BlockClaim) -> list[bytes]:
        self._claims.setdefault(claim.tenant, {})[claim] = None
        if claim.salt is None:
            return []
        return self._learn_ttl(claim.tenant, claim.salt.ttl, claim.arrived) + self._learn_size(claim.salt)

    def leave(self, claim: BlockClaim) -> None:
        del self._claims[claim.tenant][claim]
        if not self._claims[claim.tenant]:
            del self._claims[claim.tenant]

    def expire_for(self, claim: BlockClaim) -> list[bytes]:
        """As of its arrival, since others decide how long it waits."""
        return self._expire(claim.tenant, claim.arrived)

    def keep(self, tenant: str, keys: Sequence[bytes], now: float) -> list[bytes]:
        """Retain the private pages of one request, given first to last."""
        use = next(self._uses)
        for position, key in enumerate(keys):
            self._retention.put(
                key, tenant, (use, -position), now
            )  # a page is useless without those before it
        expired = []
        if len(self._retention) > self._pages:  # above all, those of tenants that are gone
            for name in self._retention.counts():
                expired += self._expire(name, self._first_arrival(name, now))
        return expired + _keys(self._retention.trim(tenant))

    def _first_arrival(self, tenant: str, now: float) -> float:
        return next((claim.arrived for claim in self._claims.get(tenant, ())), now)

    def _expire(self, tenant: str, now: float) -> list[bytes]:
        return _keys(self._retention.expire(now - self._ttls.get(tenant, 0), tenant))

    def _learn_ttl(self, tenant: str, ttl: float, now: float) -> list[bytes]:
        if not ttl or ttl == self._ttls.get(tenant):
            return []
        # Or a longer TTL would revive just those expired pages that others' traffic had not yet cleared.
        expired = self._expire(tenant, self._first_arrival(tenant, now))
        self._ttls[tenant] = ttl
        return expired

    def _learn_size(self, salt: Salt) -> list[bytes]:
        tenant = salt.tenant.hex()
        if (salt.demand, salt.cache_tokens) == (self._demand, self._requested.get(tenant, -1)):
            return []
        self._demand = salt.demand
        self._requested[tenant] = salt.cache_tokens
        return _keys(self._retention.set_allowances(self._divide()))

    def _divide(self) -> dict[str, int]:
        # Verification's allowance never shrinks with the tenants': a replica that can't hit is taken out.
        asked = self._requested.get(_VERIFICATION) or 0
        set_aside = min(asked // self._page_size, self._pages // 2)
        demand = replace(self._demand, set_tokens=max(0, self._demand.set_tokens - asked))
        allowance = {
            size: demand.allowance(size, self._pages - set_aside, self._page_size)
            for size in set(self._requested.values())
        }
        return {
            tenant: set_aside if tenant == _VERIFICATION else allowance[size]
            for tenant, size in self._requested.items()
        }


def _keys(evicted: Sequence[Kept[bytes]]) -> list[bytes]:
    return [kept.page for kept in evicted]
