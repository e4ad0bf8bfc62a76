"""Reads a chat request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from partywall.core.conversation import Conversation, Message, NamedTool, Speaker, Tool, ToolCall
from partywall.http.protocols.common.choices import ChoicesRequest
from partywall.http.protocols.common.content import (
    Effort,
    ImagePart,
    JsonArguments,
    MediaPart,
    Parts,
    RefusalPart,
    TemplateOptions,
    TextPart,
    ThinkingConfig,
    ToolName,
    images_of,
    reasoning_settings,
    text_of,
)
from partywall.http.protocols.common.generation import Alternatives
from partywall.http.protocols.common.thinking import RedactedThinkingBlock, ThinkingBlock, signed_reasoning_of
from partywall.http.transport.wire import ByType, Label, Wire
from partywall.serving.chat import MAX_MESSAGES, MAX_TOOLS
from partywall.text.schemas import Schema


class CalledFunction(Wire):
    echoed = True

    name: Label
    arguments: JsonArguments | dict[str, Any]


class ChatToolCall(Wire):
    echoed = True

    id: Label
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Wire):
    inert = {"annotations": [[]], "images": [[]], "prefix": [False], "partial": [False]}
    echoed = True
    never_hints = {"function_call", "audio", "images", "prefix", "partial"}  # the last two ask to continue it

    role: Speaker
    content: str | Parts[Annotated[TextPart | RefusalPart | ImagePart | MediaPart, ByType()]] | None = None
    refusal: str | None = None
    name: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking_blocks: Parts[Annotated[ThinkingBlock | RedactedThinkingBlock, ByType()]] = []
    tool_calls: Parts[ChatToolCall] = []
    tool_call_id: Label | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        has_reasoning = self.reasoning_content or self.reasoning or self.thinking_blocks
        is_reply = self.tool_calls or has_reasoning or self.refusal
        if self.role != "assistant" and is_reply:
            raise ValueError("only an assistant's message has tool_calls, reasoning or a refusal")
        if self.content is None and not is_reply:
            raise ValueError("content is required")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("tool_call_id goes with the role tool, which needs it")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content differ; send one of them")
        return self

    def message(self) -> Message:
        return Message(
            role=self.role,
            content=text_of(self.content) + (self.refusal or ""),
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=tuple(
                ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
            ),
            tool_call_id=self.tool_call_id,
            images=images_of(self.content),
            signed_reasoning=signed_reasoning_of(self.thinking_blocks),
        )


ChatMessages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Function(Wire):
    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ChatTool(Wire):
    hints = {"cache_control"}

    type: Literal["function"] = "function"
    function: Function


class ChosenFunction(Wire):
    name: ToolName


class ChosenTool(Wire):
    type: Literal["function"]
    function: ChosenFunction


class ChatReasoning(Wire):
    """As OpenRouter and others take it."""

    inert = {"exclude": [False]}
    hints = {"summary"}

    effort: Effort | None = None


class PromptFields(Wire):
    """Those that shape the prompt around the messages, here and on /tokenize."""

    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    reasoning: ChatReasoning | None = None
    thinking: ThinkingConfig | None = None

    @model_validator(mode="after")
    def _prompt_fields_agree(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise ValueError("continue_final_message and add_generation_prompt can't both be true")
        if len({self.reasoning_effort, self.reasoning and self.reasoning.effort} - {None}) > 1:
            raise ValueError("reasoning_effort and reasoning.effort differ; send one of them")
        return self

    @property
    def spellings(self) -> Mapping[str, str]:
        effort = "reasoning_effort" if self.reasoning_effort else "reasoning.effort"
        return {**super().spellings, "reasoning_effort": effort, "thinking_budget": "thinking.budget_tokens"}

    def around(self, messages: Sequence[ChatMessage]) -> Conversation:
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        ending: Literal["new_reply", "closed"] = "new_reply" if self.add_generation_prompt else "closed"
        return Conversation(
            messages=[message.message() for message in messages],
            tools=[tool.function.tool() for tool in self.tools],
            reasoning=reasoning_settings(self.thinking, effort),
            template_options=self.chat_template_kwargs,
            ending="continue" if self.continue_final_message else ending,
        )


class ChatRequest(PromptFields, ChoicesRequest):
    inert = {
        "echo": [False],
        "modalities": [["text"]],
        "add_special_tokens": [False],
        "include_reasoning": [True],
    }
    hints = {"store"}

    messages: ChatMessages
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.output_limit == 0:
            raise ValueError("max_tokens must be at least 1")
        return self

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return replace(
            self.around(self.messages),
            tool_choice=NamedTool(choice.function.name) if isinstance(choice, ChosenTool) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            output_format=self.output_format,
        )
