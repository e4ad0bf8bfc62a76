"""How a pool of pages is divided: pinned prefixes, a working area, and the tenants' allowances."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from partywall.core.errors import SetupError


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True, slots=True)
class Partition:
    """Sizes in pages."""

    pinned: int
    working: int
    retained: int
    context: int  # one sequence of the full window

    @classmethod
    def plan(
        cls, *, pool_tokens: int, window: int, pinned: int, page_size: int, working_share: float = 0.5
    ) -> Self:
        context = pages_for(window, page_size)
        rest = pool_tokens // page_size - pinned
        if rest < context:
            prefixes = f" beside {pinned * page_size} tokens of shared prefixes" if pinned else ""
            shorter = f", or lower max_model_len to {rest * page_size}" if rest > 0 else ""
            raise SetupError(
                f"a KV pool of {pool_tokens} tokens can't hold the window of {window} tokens{prefixes}: "
                f"raise kv_cache_tokens to at least {(context + pinned) * page_size}{shorter}"
            )
        working = max(context, int(rest * working_share))
        return cls(pinned, working, rest - working, context)

    @property
    def total(self) -> int:
        return self.pinned + self.working + self.retained

    @property
    def tenant_working(self) -> int:
        """The most that one tenant may have in use. Where two contexts fit, it leaves one to the others."""
        return self.working - self.context if self.working >= 2 * self.context else self.working


def divide(retained: int, requested: Mapping[str, int | None]) -> dict[str, int]:
    """Give tenants the pages set for them, and those with None equal shares of the rest.

    Set allowances that exceed `retained` shrink in proportion: promising more than there is would let
    one tenant's pages push out another's.
    """
    total = sum(size or 0 for size in requested.values())
    unset = sum(size is None for size in requested.values())
    share = max(0, retained - total) // max(1, unset)
    return {
        tenant: share if size is None else size * retained // max(total, retained, 1)
        for tenant, size in requested.items()
    }
