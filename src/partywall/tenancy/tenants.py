"""A tenant, and what the operator can set for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from partywall.config.price import Amount
from partywall.core.errors import InvalidRequest
from partywall.core.scope import DEFAULT_CACHE_TTL, TenantPolicy

Status = Literal["active", "suspended", "erased"]
BudgetPeriod = Literal["day", "week", "month"]

DEFAULT_RESPONSE_TTL = 86_400.0

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_TEN_YEARS = 10 * 366 * 86_400

_Limit = Annotated[int, Field(ge=1, le=10**12)]
_ModelName = Annotated[str, Field(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f\x7f]*$")]


class TenantSettings(BaseModel):
    """None means no limit, every model, an equal share of the cache, or no scheduled rotation."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    rpm: _Limit | None = None
    tpm: _Limit | None = None
    concurrency: _Limit | None = None
    models: list[_ModelName] | None = Field(default=None, max_length=1000)
    weight: float = Field(default=1.0, ge=0.001, le=1000)
    cache_tokens: int | None = Field(default=None, ge=0, le=10**12)
    cache_ttl: float = Field(default=DEFAULT_CACHE_TTL, gt=0, le=_TEN_YEARS)
    isolate_users: bool = False
    rotate_every: float | None = Field(default=None, ge=1, le=_TEN_YEARS)
    response_ttl: float = Field(default=DEFAULT_RESPONSE_TTL, ge=0, le=_TEN_YEARS)  # 0 keeps none
    disk_tokens: int | None = Field(default=None, ge=0, le=10**12)
    budget: Amount | None = None
    budget_period: BudgetPeriod = "month"
    budget_alert: int = Field(default=80, ge=1, le=100)  # percent

    def changed(self, changes: Mapping[str, Any]) -> Self:
        try:
            return self.model_validate({**self.model_dump(), **changes})
        except ValidationError as error:
            raise invalid_field(error) from None


@dataclass(frozen=True)
class Tenant:
    name: str
    status: Status
    settings: TenantSettings
    secret: bytes = field(repr=False)  # empty once erased
    epoch: int  # as of `rotated_at`
    rotated_at: float
    created_at: float

    @cached_property
    def policy(self) -> TenantPolicy:
        settings = self.settings
        return TenantPolicy(
            self.name,
            weight=settings.weight,
            cache_tokens=settings.cache_tokens,
            cache_ttl=settings.cache_ttl,
            isolate_users=settings.isolate_users,
            disk_tokens=settings.disk_tokens,
        )

    def epoch_at(self, now: float) -> int:
        """Scheduled rotation is arithmetic, so every server agrees on it and no job has to run.

        `now` comes from the rotation clock.
        """
        period = self.settings.rotate_every
        return self.epoch + (int(max(0, now - self.rotated_at) // period) if period else 0)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, **self.settings.model_dump()}


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name.lower() != "all"


def check_name(name: str, owner: str) -> None:
    if not is_name(name):
        raise InvalidRequest(
            f"{owner}'s name has 1 to 64 letters, digits, dots, dashes and underscores, "
            "starts with a letter or a digit, and is not `all`",
            param="name",
        )


def invalid_field(error: ValidationError) -> InvalidRequest:
    problem = error.errors(include_input=False)[0]
    name = ".".join(map(str, problem["loc"]))[:64]
    what = (
        "unknown field"
        if problem["type"] == "extra_forbidden"
        else problem["msg"].removeprefix("Value error, ")
    )
    return InvalidRequest(f"{name}: {what}" if name else what, param=name or None)
