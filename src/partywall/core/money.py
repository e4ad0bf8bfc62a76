"""Prices and costs, in exact decimals of whichever currency the operator bills in."""

from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, Self

from partywall.core.jobs import Usage

# A cost then has at most 15 places, so Decimal's 28 digits hold any sum below 10^13 exactly.
MAX_PLACES = 9
MAX_DIGITS = 15  # which a float, as YAML and JSON are read, carries unchanged
MAX_AMOUNT = 10**12

_TOKENS_PRICED = 1_000_000


class Price(NamedTuple):
    """For a million tokens."""

    input: Decimal
    cached: Decimal
    cache_write: Decimal
    output: Decimal

    def __str__(self) -> str:
        """As the store keeps it."""
        return " ".join(map(plain, self))

    @classmethod
    @lru_cache(1024)
    def parse(cls, text: str) -> Self:
        return cls(*map(Decimal, text.split()))

    def cost(self, usage: Usage) -> Decimal:
        uncached = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
        return (
            uncached * self.input
            + usage.cached_tokens * self.cached
            + usage.cache_write_tokens * self.cache_write
            + usage.output_tokens * self.output
        ) / _TOKENS_PRICED

    def saved(self, usage: Usage) -> Decimal:
        """How much more it would have cost with no cache. Less than 0 where writes were never read."""
        return (
            usage.cached_tokens * (self.input - self.cached)
            + usage.cache_write_tokens * (self.input - self.cache_write)
        ) / _TOKENS_PRICED

    def most(self, usage: Usage) -> Decimal:
        """What it can cost, whatever the cache does."""
        dearest = max(self.input, self.cached, self.cache_write)
        return (usage.prompt_tokens * dearest + usage.output_tokens * self.output) / _TOKENS_PRICED


def plain(amount: Decimal) -> str:
    """With no exponent, no zeros at its end, and no sign on a zero."""
    return f"{amount.normalize() + 0:f}"
