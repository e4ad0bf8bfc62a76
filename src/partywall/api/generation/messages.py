"""Chat messages: their wire form, and their tokens."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from partywall.api.generation.tools import Tool
from partywall.api.served import ServedModel
from partywall.api.shape import check_shape
from partywall.api.wire import ANY, Label, Wire
from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens
from partywall.text.template import ChatTemplate

MAX_MESSAGES = 4096
MAX_PARTS = 1024


class TextPart(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"cache_control": ANY, "prompt_cache_breakpoint": ANY}

    type: Literal["text"]
    text: str


class CalledFunction(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"parsed_arguments": ANY}  # the openai SDK's own addition

    name: Label
    arguments: str | dict[str, Any]

    @model_validator(mode="after")
    def _is_cheap_to_parse(self) -> Self:
        if isinstance(self.arguments, str):  # a template gets it as an object
            check_shape(self.arguments.encode())
        return self


class ToolCall(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"index": ANY}

    id: Label
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"annotations": [[]], "cache_control": ANY, "parsed": ANY}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True)] | None = None
    name: Label | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_PARTS, fail_fast=True)] = []
    tool_call_id: Label | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant's message has tool_calls or reasoning_content")
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("content is required")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("tool_call_id goes with the role tool, which needs it")
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [{"id": call.id, "function": dict(call.function)} for call in self.tool_calls],
        }
        return {
            "role": self.role,
            "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
            **{key: value for key, value in optional.items() if value},
            **({"tool_call_id": self.tool_call_id} if self.role == "tool" else {}),
        }


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
TemplateOptions = Annotated[dict[str, Any], Field(max_length=64)]


def template_of(model: ServedModel) -> ChatTemplate:
    if model.template is None:
        raise InvalidRequest(
            f"The model {model.name} has no chat template, so it takes no messages.", param="messages"
        )
    return model.template


def encode_chat(
    model: ServedModel,
    messages: Sequence[Message],
    options: TemplateOptions,
    add_generation_prompt: bool,
    tools: Sequence[Tool] = (),
    *,
    may_think: bool = True,
) -> Tokens:
    return template_of(model).encode(
        [message.for_template() for message in messages],
        tools=[tool.for_template() for tool in tools],
        options=options,
        add_generation_prompt=add_generation_prompt,
        may_think=may_think,
    )
