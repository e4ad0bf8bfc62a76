"""The `price` section of a model."""

from decimal import Decimal
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from partywall.config.section import Section
from partywall.core.money import MAX_AMOUNT, MAX_DIGITS, MAX_PLACES, Price, plain


def _short_enough(amount: Decimal) -> Decimal:
    if len(amount.normalize().as_tuple().digits) > MAX_DIGITS:
        raise ValueError(f"an amount has at most {MAX_DIGITS} digits")
    return amount


Amount = Annotated[
    Decimal,
    Field(ge=0, le=MAX_AMOUNT, decimal_places=MAX_PLACES, strict=False),
    AfterValidator(_short_enough),
    PlainSerializer(plain),
]


class PriceConfig(Section):
    input: Amount = Field(description="For a million prompt tokens that were not cached")
    cached: Amount | None = Field(default=None, description="For a million cached tokens. Unset: `input`")
    cache_write: Amount | None = Field(
        default=None, description="For a million tokens that a provider wrote to its cache. Unset: `input`"
    )
    output: Amount | None = Field(
        default=None, description="For a million output tokens. Required of a model that generates"
    )

    @model_validator(mode="before")
    @classmethod
    def _no_decimal_comma(cls, fields: object) -> object:
        """YAML reads `{input: 0,25}` as two keys."""
        if isinstance(fields, dict) and any(isinstance(key, int) for key in fields):
            raise ValueError("write an amount with a point and no comma, as in 1500.25")
        return fields

    @cached_property
    def rates(self) -> Price:
        return Price(
            input=self.input,
            cached=self.input if self.cached is None else self.cached,
            cache_write=self.input if self.cache_write is None else self.cache_write,
            output=self.output or Decimal(),
        )
