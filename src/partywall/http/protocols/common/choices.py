"""What OpenAI's chat and completions APIs have in common: most fields, and a reply of choices."""

import time
from collections.abc import AsyncGenerator, Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Self

import orjson
from pydantic import Field, field_validator, model_validator
from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.admission import MAX_CHOICES
from partywall.core.conversation import (
    ChoiceOutput,
    JsonOutput,
    OutputFormat,
    RegexOutput,
)
from partywall.core.jobs import Usage
from partywall.core.replies import ReplyDelta, ReplyEvent
from partywall.http.protocols.common.generation import Alternatives, GenerationRequest, Stop, Stops
from partywall.http.transport.events import DONE, EventStream, ServerEvent
from partywall.http.transport.json_response import Json, JSONResponse
from partywall.http.transport.wire import ByType, Label, Place, Wire, general_name
from partywall.serving.context import RequestContext
from partywall.serving.reply import Reply, WholeChoice
from partywall.text.schemas import MAX_SCHEMA_BYTES, Schema

_QUICK_LOGPROBS = 256  # writing this many takes about as long as a hop to a thread


class TextFormat(Wire):
    type: Literal["text"]


class ObjectFormat(Wire):
    type: Literal["json_object"]


class NamedSchema(Wire):
    name: Label = ""
    description: str = ""
    definition: Schema = Field(alias="schema")
    strict: Any = True

    @property
    def output_format(self) -> JsonOutput:
        return JsonOutput(self.definition, strict="strict" in self.model_fields_set and self.strict is True)

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.description:  # which the model isn't shown
            context.fields.ignore(general_name((*place, "description")))


class SchemaFormat(Wire):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuredOutputs(Wire):
    """vLLM's."""

    inert = {"disable_any_whitespace": [False], "disable_additional_properties": [False]}
    hints = {"disable_fallback"}

    definition: Schema | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = Field(default=None, min_length=1)
    choice: list[Annotated[str, Field(min_length=1)]] | None = Field(
        default=None, min_length=1, fail_fast=True
    )

    @field_validator("definition", mode="before", json_schema_input_type=Schema | str | None)
    @classmethod
    def _may_be_text(cls, value: Any) -> Any:
        if isinstance(value, str) and len(value) > MAX_SCHEMA_BYTES:
            raise ValueError(f"a schema has at most {MAX_SCHEMA_BYTES} bytes")
        return orjson.loads(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        forms = (self.definition, self.json_object, self.regex, self.choice)
        if sum(form is not None for form in forms) != 1:
            raise ValueError(
                "give exactly one of json, json_object, regex and choice. "
                "grammar and structural_tag are not supported"
            )
        return self

    @property
    def output_format(self) -> OutputFormat:
        if self.regex:
            return RegexOutput(self.regex)
        return ChoiceOutput(tuple(self.choice)) if self.choice else JsonOutput(self.definition)


class ChoicesRequest(GenerationRequest):
    max_tokens: int | None = Field(default=None, ge=0)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops = []
    response_format: Annotated[TextFormat | ObjectFormat | SchemaFormat, ByType()] | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: Alternatives | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one of them")
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("Send either structured_outputs or response_format")
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("prompt_logprobs can't go with stream")
        return self

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens if self.max_tokens is None else self.max_tokens

    @property
    def output_format(self) -> OutputFormat | None:
        if self.structured_outputs:
            return self.structured_outputs.output_format
        if isinstance(self.response_format, SchemaFormat):
            return self.response_format.json_schema.output_format
        return JsonOutput() if isinstance(self.response_format, ObjectFormat) else None

    @property
    def spellings(self) -> Mapping[str, str]:
        spellings = {"response_format": "structured_outputs"} if self.structured_outputs else {}
        return spellings if self.prompt_logprobs is None else spellings | {"echo": "prompt_logprobs"}


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: NotRequired[int]


class ChoicesUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class ChoicesReply(TypedDict):
    id: str
    created: int
    model: str


ChoiceChunk = tuple[Json, list[Any]]
"""A choice in a stream's chunk, and what of it the model generated."""


def head_of(context: RequestContext, reply: Reply, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{context.id}", "created": int(time.time()), "model": reply.model, "object": kind}


async def whole_reply(
    context: RequestContext, reply: Reply, write: Callable[[list[WholeChoice]], Json]
) -> Response:
    """`write` gives all but the usage."""
    choices = await reply.collect()
    scored = [each for choice in choices for each in (*choice.logprobs, *choice.prompt_logprobs)]

    def respond() -> Response:
        return JSONResponse(write(choices) | {"usage": _usage(reply.usage)})

    if sum(1 + len(each.top) for each in scored) > _QUICK_LOGPROBS:
        return await context.offload(respond, long=True)
    return respond()


def streamed_reply(
    context: RequestContext,
    request: ChoicesRequest,
    reply: Reply,
    head: Json,
    write: Callable[[ReplyEvent], list[ChoiceChunk]],
) -> Response:
    """It ends with [DONE] only if all went well."""

    async def events() -> AsyncGenerator[list[ServerEvent], None]:
        async for event in reply:
            is_long = isinstance(event, ReplyDelta) and event.prompt_logprobs
            chunks = await context.offload(partial(write, event), long=True) if is_long else write(event)
            yield [
                ServerEvent({**head, "choices": [choice]}, generated=generated)
                for choice, generated in chunks
            ]
        if request.stream_options.include_usage:
            yield [ServerEvent({**head, "choices": [], "usage": _usage(reply.usage)})]
        yield [DONE]

    return EventStream(events(), padded=request.padded)


def _usage(usage: Usage) -> ChoicesUsage:
    details: PromptTokensDetails = {"cached_tokens": usage.cached_tokens}
    if usage.cache_write_tokens:
        details["cache_write_tokens"] = usage.cache_write_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": details,
    }
