"""Reads a Responses request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, PositiveInt

from partywall.core.conversation import (
    Conversation,
    JsonOutput,
    Message,
    NamedTool,
    ReasoningSettings,
    ToolChoice,
)
from partywall.core.errors import InvalidRequest
from partywall.core.truncation import Truncation
from partywall.http.protocols.common.choices import NamedSchema, ObjectFormat, TextFormat
from partywall.http.protocols.common.content import Effort, TemplateOptions
from partywall.http.protocols.common.generation import SAMPLING_FIELDS, Alternatives, GenerationRequest
from partywall.http.protocols.common.request import ModelRequest
from partywall.http.protocols.responses.items import InputItem
from partywall.http.protocols.responses.tools import (
    AllowedTools,
    ChosenHostedTool,
    ChosenResponseTool,
    HostedTool,
    OfferedTool,
    ResponseTool,
    full_name,
    offered_tools,
)
from partywall.http.transport.wire import ByType, Label, Place, Wire
from partywall.serving.chat import MAX_MESSAGES, MAX_TOOLS
from partywall.serving.context import RequestContext

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED = "reasoning.encrypted_content"

Summary = Literal["auto", "concise", "detailed"]


class FlatSchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextSettings(Wire):
    hints = {"verbosity"}

    format: Annotated[TextFormat | ObjectFormat | FlatSchemaFormat, ByType()] = TextFormat(type="text")


class ResponseReasoning(Wire):
    inert = {"context": ["auto"], "mode": ["standard"]}
    hints = {"context", "generate_summary"}

    effort: Effort | None = None
    summary: Summary | None = None

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.summary:  # no summary is made: the reasoning itself stands in its place
            context.fields.ignore("reasoning.summary")


class InputTokensRequest(ModelRequest):
    inert = {"background": [False]}
    hints = {
        *("client_metadata", "context_management", "max_tool_calls"),
        *("store", "include", "max_output_tokens", "top_logprobs", *SAMPLING_FIELDS),
    }

    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[
        list[Annotated[ResponseTool, ByType()]], Field(max_length=MAX_TOOLS, fail_fast=True)
    ] = []
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[ChosenResponseTool | AllowedTools | ChosenHostedTool, ByType()]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ResponseReasoning = ResponseReasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: TemplateOptions = {}

    @property
    def spellings(self) -> Mapping[str, str]:
        return {
            "truncate_prompt_tokens": "truncate_prompt_tokens"
            if self.truncate_prompt_tokens
            else "truncation",
            "messages": "input",
            "response_format": "text.format",
            "reasoning_effort": "reasoning.effort",
            "logprobs": "top_logprobs",
        }

    @property
    def cutting(self) -> Truncation:
        keep = self.truncate_prompt_tokens
        return Truncation(-1 if keep is None and self.truncation == "auto" else keep, self.truncation_side)

    def conversation(self, history: Sequence[Message]) -> Conversation:
        text_format = self.text.format
        output = text_format.output_format if isinstance(text_format, FlatSchemaFormat) else JsonOutput()
        return Conversation(
            messages=[Message("system", self.instructions), *history] if self.instructions else history,
            tools=[each.tool for each in self.offered],
            tool_choice=self._choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            output_format=None if text_format.type == "text" else output,
            reasoning=ReasoningSettings(effort=self.reasoning.effort),
            template_options=self.chat_template_kwargs,
        )

    @cached_property
    def offered(self) -> list[OfferedTool]:
        """The tools that the model is shown."""
        if not isinstance(self.tool_choice, AllowedTools):
            return list(offered_tools(self.tools, allowed=None))
        chosen = [each for each in self.tool_choice.tools if isinstance(each, ChosenResponseTool)]
        allowed = {full_name(each.namespace, each.name) for each in chosen}
        offered = list(offered_tools(self.tools, allowed))
        if allowed != {each.tool.name for each in offered}:
            raise InvalidRequest("tool_choice allows a tool that is not in tools.", param="tool_choice")
        return offered

    def _choice(self) -> ToolChoice:
        match choice := self.tool_choice:
            case ChosenResponseTool():
                return NamedTool(full_name(choice.namespace, choice.name))
            case AllowedTools():
                return choice.mode
            case ChosenHostedTool():  # which has been refused
                return "none"
        return choice


class ResponseRequest(InputTokensRequest, GenerationRequest):
    max_output_tokens: PositiveInt | None = None
    store: bool = True
    include: list[Label] = Field(default=[], max_length=32)
    top_logprobs: Alternatives = 0
    metadata: dict[Label, Label | bool | int | float | None] = Field(default={}, max_length=64)

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        for name in self.include:
            if name == _ENCRYPTED:
                context.fields.signatures.add(f"include.{name}")
            elif name != _LOGPROBS:
                context.fields.ignore(f"include.{name}")

    def repeated(self) -> dict[str, Any]:
        """The settings that a response repeats. The large ones are written now, once."""
        tools = [tool for tool in self.tools if not isinstance(tool, HostedTool)]
        return {
            **{name: getattr(self, name) for name in _REPEATED_AS_THEY_ARE},
            "tools": _written("tools", tools),
            "tool_choice": _written("tool_choice", self.tool_choice),
            "text": _written("text", self.text),
            "reasoning": _written("reasoning", self.reasoning),
            "max_tool_calls": None,
            "background": False,
            "service_tier": "default",
        }


_REPEATED_AS_THEY_ARE = (
    *("instructions", "previous_response_id", "parallel_tool_calls", "truncation", "max_output_tokens"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs"),
    *("metadata", "user", "safety_identifier", "prompt_cache_key"),
)


def _written(name: str, value: object) -> orjson.Fragment:
    try:
        return orjson.Fragment(orjson.dumps(value, default=_declared_fields))
    except orjson.JSONEncodeError:  # of all that it has parsed, orjson refuses to write only deep nesting
        raise InvalidRequest(f"{name} nests too deeply.", param=name) from None


def _declared_fields(wire: Wire) -> dict[str, Any]:
    return {field.alias or name: getattr(wire, name) for name, field in type(wire).model_fields.items()}
