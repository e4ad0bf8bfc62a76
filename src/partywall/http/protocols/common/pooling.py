"""What the routes of pooling models have in common."""

from typing import Any, Literal

from typing_extensions import TypedDict

from partywall.core.errors import InvalidRequest
from partywall.core.truncation import Truncation
from partywall.http.protocols.common.request import ModelRequest
from partywall.http.transport.wire import Label
from partywall.serving.batch import BatchSettings
from partywall.serving.context import RequestContext
from partywall.serving.pooling import PoolingResult


class PoolingRequest(ModelRequest):
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"
    prompt_name: Label | None = None

    @property
    def settings(self) -> BatchSettings:
        return BatchSettings(
            model=self.model,
            narrowing=self.narrowing,
            truncation=self.cutting,
            pad=self.padding == "max_length",
            prompt_name=self.prompt_name,
        )


class TruncatesAsTei(PoolingRequest):
    """With the two fields of text-embeddings-inference."""

    truncate: bool = False
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    @property
    def cutting(self) -> Truncation:
        keep, side = self.truncate_prompt_tokens, self.truncation_side
        if self.truncation_direction and not side:
            side = "left" if self.truncation_direction.lower() == "left" else "right"
        return Truncation(-1 if self.truncate and keep is None else keep, side)


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class PoolingReply(TypedDict):
    id: str
    model: str
    usage: InputUsage


class ListReply(PoolingReply):
    object: Literal["list"]


def envelope(
    context: RequestContext, result: PoolingResult[Any], prefix: str, **members: Any
) -> dict[str, Any]:
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    return {"id": f"{prefix}-{context.id}", "model": result.model, **members, "usage": usage}


def named(field: str, value: Any, *, is_list: bool, may_be_empty: bool = False) -> list[tuple[str, Any]]:
    """The value or each of its items, after the name that an error gives it."""
    if is_list and not value:
        raise InvalidRequest(f"{field} is empty.", param=field)
    items = [(f"{field}[{index}]", item) for index, item in enumerate(value)] if is_list else [(field, value)]
    for name, item in items:
        if not item and not may_be_empty:
            raise InvalidRequest(f"{name} is empty.", param=name)
    return items
