"""Reads a Messages request."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from partywall.core.conversation import (
    Conversation,
    JsonOutput,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    ToolChoice,
)
from partywall.core.fields import FieldReport
from partywall.core.scope import Narrowing
from partywall.http.protocols.common.content import (
    Effort,
    ImagePart,
    MediaPart,
    Parts,
    TemplateOptions,
    TextPart,
    ThinkingConfig,
    ToolName,
    images_of,
    reasoning_settings,
    text_of,
)
from partywall.http.protocols.common.generation import SAMPLING_FIELDS, GenerationRequest, Stops
from partywall.http.protocols.common.request import ModelRequest
from partywall.http.protocols.common.thinking import RedactedThinkingBlock, ThinkingBlock, signed_reasoning_of
from partywall.http.transport.wire import ByType, Label, Place, Wire
from partywall.serving.chat import MAX_MESSAGES, MAX_TOOLS
from partywall.serving.context import RequestContext
from partywall.text.schemas import Schema

_ANTHROPIC_TOOL_TYPE = r"^([a-z][a-z0-9_]{0,40}_[0-9]{8}|mcp_toolset|tool_search_tool_[a-z0-9]{1,10})$"
_BILLING_HEADER = "x-anthropic-billing-header"


class ToolUseBlock(Wire):
    inert = {"caller": [{"type": "direct"}]}
    echoed = True

    type: Literal["tool_use"]
    id: Label
    name: Label
    input: dict[str, Any]


class ToolReference(Wire):
    """What a client's own search for tools found. Every tool is shown from the start, so its name will do."""

    echoed = True

    type: Literal["tool_reference"]
    tool_name: Label


class ToolResultBlock(Wire):
    inert = {"is_error": [False]}  # a template has no place for it
    echoed = True

    type: Literal["tool_result"]
    tool_use_id: Label
    content: str | Parts[Annotated[TextPart | ToolReference | ImagePart | MediaPart, ByType()]] = ""

    def message(self) -> Message:
        content = self.content
        if not isinstance(content, str):
            content = [
                TextPart(type="text", text=part.tool_name) if isinstance(part, ToolReference) else part
                for part in content
            ]
        return Message("tool", text_of(content), tool_call_id=self.tool_use_id, images=images_of(content))


Block = (
    TextPart | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock | ImagePart | MediaPart
)

_ROLE_OF_BLOCK = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


class Turn(Wire):
    echoed = True
    never_hints = {"tool_calls", "tool_call_id"}  # of the chat API

    role: Literal["user", "assistant", "system"]
    content: str | Parts[Annotated[Block, ByType()]]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in () if isinstance(self.content, str) else self.content:
            if (role := _ROLE_OF_BLOCK.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block goes only in a message of the {role}")
        return self

    def messages(self) -> Iterator[Message]:
        blocks = self.content
        if isinstance(blocks, str) or not blocks:
            yield Message(self.role, text_of(blocks))
        elif self.role == "assistant":
            reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
            calls = [
                ToolCall(block.id, block.name, block.input)
                for block in blocks
                if isinstance(block, ToolUseBlock)
            ]
            # Text on both sides of a call was one text, until the call split it.
            runs = groupby(blocks, lambda block: isinstance(block, TextPart))
            text = "".join(text_of(list(run)) for _, run in runs)
            yield Message(
                "assistant",
                text,
                reasoning=reasoning,
                tool_calls=tuple(calls),
                images=images_of(blocks),
                signed_reasoning=signed_reasoning_of(blocks),
            )
        else:
            for are_results, run in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
                if are_results:
                    yield from (block.message() for block in run if isinstance(block, ToolResultBlock))
                else:
                    parts = list(run)
                    yield Message(self.role, text_of(parts), images=images_of(parts))


class ClientTool(Wire):
    inert = {"defer_loading": [False], "allowed_callers": [["direct"]]}
    hints = {"cache_control", "defer_loading", "eager_input_streaming"}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Schema
    strict: bool = False


class AnthropicTool(Wire):
    """One that only Anthropic can run, or only its models know. The model isn't shown it."""

    echoed = True

    type: str = Field(json_schema_extra={"pattern": _ANTHROPIC_TOOL_TYPE})

    @field_validator("type")
    @classmethod
    def _is_one_of_theirs(cls, kind: str) -> str:
        if not re.fullmatch(_ANTHROPIC_TOOL_TYPE, kind):
            raise ValueError("a tool has a name and an input_schema, and either no type or custom")
        return kind

    def report(self, context: RequestContext, place: Place = ()) -> None:
        context.fields.ignore(f"tools.{self.type}")


class ToolUsePolicy(Wire):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name goes with the type tool, which needs it")
        return self

    @property
    def choice(self) -> ToolChoice:
        if self.name:
            return NamedTool(self.name)
        return "required" if self.type == "any" else "none" if self.type == "none" else "auto"


class OutputSchema(Wire):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Wire):
    hints = {"task_budget"}

    effort: Effort | None = None
    format: OutputSchema | None = None


class Metadata(Wire):
    echoed = True

    user_id: Label | None = None


class CountTokensRequest(ModelRequest):
    inert = {"speed": ["standard"], "inference_geo": ["global"], "mcp_servers": [[]]}
    hints = {"store", "context_management", "speed", "max_tokens", "stop_sequences", *SAMPLING_FIELDS}

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: str | Parts[TextPart] = ""
    tools: Annotated[
        list[Annotated[ClientTool | AnthropicTool, ByType(lambda _: "custom")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ] = []
    tool_choice: ToolUsePolicy = ToolUsePolicy(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputSchema | None = None  # the earlier place of output_config.format
    metadata: Metadata = Metadata()
    chat_template_kwargs: TemplateOptions = {}

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        if self.output_format and self.output_config.format:
            raise ValueError("Send either output_config.format or output_format")
        if len({self.user, self.metadata.user_id} - {None}) > 1:
            raise ValueError("metadata.user_id and user differ; send one of them")
        return self

    @property
    def spellings(self) -> Mapping[str, str]:
        return {
            "stop": "stop_sequences",
            "response_format": "output_config.format",
            "reasoning_effort": "output_config.effort",
            "thinking_budget": "thinking.budget_tokens",
        }

    @property
    def narrowing(self) -> Narrowing:
        return replace(super().narrowing, user=self.metadata.user_id or self.user)

    def conversation(self, fields: FieldReport) -> Conversation:
        system = _without_billing_header(text_of(self.system), fields)
        messages = [message for turn in self.messages for message in turn.messages()]
        output = self.output_config.format or self.output_format
        return Conversation(
            messages=[Message("system", system), *messages] if system else messages,
            tools=[
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if isinstance(tool, ClientTool)
            ],
            tool_choice=self.tool_choice.choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            output_format=JsonOutput(output.definition) if output else None,
            reasoning=reasoning_settings(self.thinking, self.output_config.effort),
            template_options=self.chat_template_kwargs,
            ending="continue" if messages[-1].role == "assistant" else "new_reply",
        )


class MessagesRequest(CountTokensRequest, GenerationRequest):
    max_tokens: PositiveInt
    stop_sequences: Stops = []


def _without_billing_header(system: str, fields: FieldReport) -> str:
    """Claude Code opens each conversation with a line that differs, after which no prefix would ever hit."""
    if not system.startswith(f"{_BILLING_HEADER}:"):
        return system
    fields.ignore(f"system.{_BILLING_HEADER}")
    return system.partition("\n")[2]
