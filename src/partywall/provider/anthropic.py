"""Anthropic's Messages. It caches only at breakpoints, and the gateway places all of them."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import orjson
from pydantic import NonNegativeInt

from partywall.core.conversation import (
    Conversation,
    Image,
    JsonOutput,
    Message,
    NamedTool,
    SignedReasoning,
    Tool,
    ToolCall,
)
from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.replies import CallArguments, CallStart, EndReason, Reasoning, ReplyEnd, ReplyPart, Text
from partywall.link import EngineReply, Final, Unready, parse
from partywall.provider.api import (
    Json,
    Outgoing,
    call_id,
    pieces_of,
    sampling_members,
    unsupported,
)
from partywall.provider.failures import reported_in_stream
from partywall.text.calls import NO_PARAMETERS

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_END_REASONS: dict[str, EndReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class Anthropic:
    path = "/messages"

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": api_key} if api_key else {})}

    def write(self, request: Outgoing, fields: FieldReport) -> Json:
        conversation = request.conversation
        _report(conversation, fields)
        tools = [_tool(tool) for tool in conversation.tools]
        blocks = [list(_blocks(message)) for message in conversation.messages]
        _add_breakpoints(request, tools, blocks)
        system, turns = _turns(conversation, blocks, fields)
        body = {
            "messages": turns,
            "max_tokens": request.max_tokens,
            "stream": True,
            **sampling_members(request.sampling, _SAMPLING, fields),
        }
        optional = {
            "system": system,
            "tools": tools,
            "tool_choice": tools and _tool_choice(conversation),
            "thinking": _thinking(conversation),
            "output_config": _output_config(conversation, fields),
        }
        return body | {name: value for name, value in optional.items() if value}

    def reader(self) -> "_Reader":
        return _Reader()


def _report(conversation: Conversation, fields: FieldReport) -> None:
    messages, name = conversation.messages, fields.spelling("messages")
    if conversation.ending == "new_reply" and messages[-1].role == "assistant":  # it would be continued
        unsupported("messages", fields, "a new reply after the assistant's own message")
    if conversation.output_format == JsonOutput():
        unsupported("response_format", fields, "json_object, only a JSON schema")
    if conversation.template_options:
        unsupported("chat_template_kwargs", fields)
    if any(message.name for message in messages):
        fields.ignore(f"{name}.name")
    if any(message.reasoning and not message.signed_reasoning for message in messages):
        fields.ignore(f"{name}.reasoning")  # only signed reasoning is taken back
    if any(image.detail not in (None, "auto") for message in messages for image in message.images):
        fields.ignore(f"{name}.content.detail")


def _blocks(message: Message) -> Iterator[Json]:
    content = [_part(piece) for piece in pieces_of(message)]
    if message.role == "tool":
        yield {"type": "tool_result", "tool_use_id": call_id(message.tool_call_id), "content": content}
        return
    for signed in message.signed_reasoning:
        if signed.text is None:
            yield {"type": "redacted_thinking", "data": signed.signature}
        else:
            yield {"type": "thinking", "thinking": signed.text, "signature": signed.signature}
    yield from content
    for call in message.tool_calls:
        yield {"type": "tool_use", "id": call_id(call.id), "name": call.name, "input": _input(call)}


def _part(piece: str | Image) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    media_type, _, data = piece.url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _input(call: ToolCall) -> Json:
    try:
        arguments = (
            orjson.loads(call.arguments or "{}") if isinstance(call.arguments, str) else call.arguments
        )
    except orjson.JSONDecodeError:
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidRequest(
            "This model's provider takes only a JSON object as a call's arguments.", param="messages"
        )
    return arguments


def _add_breakpoints(request: Outgoing, tools: list[Json], blocks: list[list[Json]]) -> None:
    """At most four. One ends the declared prefix, and the rest follow the marker."""
    declared, messages = request.declared, request.conversation.messages
    ends: list[Json] = []
    if declared.tools and (len(tools) > declared.tools or not declared.messages):  # tools are laid out first
        ends.append(tools[declared.tools - 1])
    elif declared.messages and (last := blocks[declared.messages - 1]):
        text = last[0]["text"]
        last[:] = [
            _part(piece) for piece in (text[: declared.characters], text[declared.characters :]) if piece
        ]
        ends.append(last[0])
    if request.is_reusable:  # a write costs more than a miss
        # The end of the system text, the last turn, and the one before, from which a history may branch.
        system_end = sum(1 for _ in takewhile(lambda message: message.role == "system", messages)) - 1
        turn_ends = [
            index
            for index, message in enumerate(messages)
            if message.role != "assistant"
            and (index + 1 == len(messages) or messages[index + 1].role == "assistant")
        ]
        for index in (system_end, *turn_ends[-2:]):
            if index >= max(0, declared.messages - 1) and blocks[index]:
                ends.append(blocks[index][-1])
    for block in ends:
        block["cache_control"] = {"type": "ephemeral"}


def _turns(
    conversation: Conversation, blocks: list[list[Json]], fields: FieldReport
) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    for message, content in zip(conversation.messages, blocks, strict=True):
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "system" and not turns:
            system += content
            continue
        if message.role == "system":  # only the newest models take one later on
            fields.ignore(f"{fields.spelling('messages')}.role")
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += content
        elif content:
            turns.append({"role": role, "content": [*content]})
    return system, turns


def _tool(tool: Tool) -> Json:
    written = {
        "name": tool.name,
        "description": tool.description,
        "input_schema": tool.parameters or NO_PARAMETERS,
    }
    return written | ({"strict": True} if tool.strict else {})


def _tool_choice(conversation: Conversation) -> Json:
    choice = conversation.tool_choice
    written: Json = (
        {"type": "tool", "name": choice.name} if isinstance(choice, NamedTool) else {"type": _CHOICES[choice]}
    )
    if not conversation.parallel_tool_calls and choice != "none":
        written["disable_parallel_tool_use"] = True
    return written


def _thinking(conversation: Conversation) -> Json | None:
    asked = conversation.reasoning
    if asked.mode == "off" or (asked.mode is None and asked.effort == "none"):
        return {"type": "disabled"}
    if asked.mode == "on" and asked.budget is not None:
        return {"type": "enabled", "budget_tokens": asked.budget, "display": "summarized"}
    # An effort only prefers reasoning, which can't go with a forced call or a reply that has begun.
    may_think = conversation.tool_choice in ("auto", "none") and conversation.ending == "new_reply"
    if asked.mode or (asked.effort and may_think):
        return {"type": "adaptive", "display": "summarized"}
    return None


def _output_config(conversation: Conversation, fields: FieldReport) -> Json:
    written: Json = {}
    effort, output = conversation.reasoning.effort, conversation.output_format
    if effort == "minimal":
        fields.ignore(fields.spelling("reasoning_effort"))
    if effort not in (None, "none"):
        written["effort"] = "low" if effort == "minimal" else effort
    if isinstance(output, JsonOutput):
        written["format"] = {"type": "json_schema", "schema": output.schema}
    return written


class _OutputDetails(EngineReply):
    thinking_tokens: NonNegativeInt = 0


class _Counts(EngineReply):
    """Each is a total so far, or left out."""

    input_tokens: NonNegativeInt | None = None  # without those that were read from the cache or written to it
    cache_read_input_tokens: NonNegativeInt | None = None
    cache_creation_input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    output_tokens_details: _OutputDetails | None = None


class _Start(EngineReply):
    usage: _Counts


class _Piece(EngineReply):
    """The start of a block, more of one, or the end of the message."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    partial_json: str = ""
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Event(EngineReply):
    type: str = "error"
    message: _Start | None = None
    content_block: _Piece = _Piece()
    delta: _Piece = _Piece()
    usage: _Counts | None = None


class _Reader:
    def __init__(self) -> None:
        self._counts: dict[str, Any] = {}
        self._thinking: list[str] = []
        self._signature = ""
        self._stop = _Piece()
        self._is_whole = False

    @property
    def usage(self) -> Usage:
        read = self._counts.get("cache_read_input_tokens", 0)
        written = self._counts.get("cache_creation_input_tokens", 0)
        prompt = self._counts.get("input_tokens", 0) + read + written
        return Usage(prompt, read, self._counts.get("output_tokens", 0), written)

    def read(self, data: bytes) -> Iterator[ReplyPart]:
        event = parse(_Event, data)
        if counts := (event.message.usage if event.message else event.usage):
            self._counts |= counts.model_dump(exclude_none=True)
        match event.type:
            case "content_block_start":
                yield from self._start(event.content_block)
            case "content_block_delta":
                yield from self._add(event.delta)
            case "content_block_stop":
                if self._signature:
                    yield SignedReasoning("".join(self._thinking), self._signature)
                self._thinking, self._signature = [], ""
            case "message_delta":
                self._stop = event.delta
            case "message_stop":
                self._is_whole = True
            case "error":
                raise reported_in_stream(data)

    def finish(self) -> tuple[list[ReplyPart], ReplyEnd]:
        if not self._is_whole:
            raise Unready("ended its stream before the reply was whole")
        if self._stop.stop_reason not in _END_REASONS:  # such as schema_enforcement_failed
            raise Final("gave up on the reply")
        if "input_tokens" not in self._counts:
            raise Final("sent no count of tokens")
        thought = self._counts.get("output_tokens_details", {}).get("thinking_tokens", 0)
        return [], ReplyEnd(0, _END_REASONS[self._stop.stop_reason], self._stop.stop_sequence, thought)

    def _start(self, block: _Piece) -> Iterator[ReplyPart]:
        if block.type == "redacted_thinking":
            yield SignedReasoning(None, block.data)
        elif block.type == "tool_use":
            yield CallStart("", block.name)
            if block.input:
                yield CallArguments(orjson.dumps(block.input).decode())
        elif block.type in ("text", "thinking"):
            yield from self._add(block)
        else:
            raise Final("sent a kind of content that was not requested")

    def _add(self, piece: _Piece) -> Iterator[ReplyPart]:
        self._signature += piece.signature or ""
        if piece.thinking:
            self._thinking.append(piece.thinking)
            yield Reasoning(piece.thinking)
        if piece.text:
            yield Text(piece.text)
        if piece.partial_json:
            yield CallArguments(piece.partial_json)
