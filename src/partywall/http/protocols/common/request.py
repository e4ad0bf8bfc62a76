"""The fields of every request to a model."""

from typing import Annotated, Literal

from pydantic import Field

from partywall.core.scope import Narrowing
from partywall.core.truncation import Truncation
from partywall.http.transport.wire import Label, Place, Wire
from partywall.serving.context import RequestContext

_DAY = 86_400


class ModelRequest(Wire):
    inert = {"store": [False], "priority": [0], "service_tier": ["auto", "default"]}
    hints = {
        "metadata",
        "service_tier",
        "priority",
        "prompt_cache_options",
        "cache_control",
        "prediction",
        "verbosity",
    }

    model: Label | None = None
    request_id: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Annotated[Label, Field(min_length=1)] | None = None
    prompt_cache_key: Label | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    user: Label | None = None
    safety_identifier: Label | None = None

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier)

    @property
    def cutting(self) -> Truncation:
        return Truncation(self.truncate_prompt_tokens, self.truncation_side)

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.prompt_cache_retention == "24h" and context.caller.policy.cache_ttl < _DAY:
            context.fields.ignore("prompt_cache_retention")
