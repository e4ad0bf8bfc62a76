"""Anthropic's Messages. It caches only at breakpoints, and the gateway places all of them."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import orjson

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
    Count,
    Json,
    Outgoing,
    call_id,
    parameters_of,
    pieces_of,
    refuse_unsupported,
    sampling_members,
)
from partywall.provider.failures import reported_in_stream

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
# Thinking must go back where it stood, and a turn here keeps no order among its text, calls and reasoning.
# So a signature that came after some of those says how many characters and calls, as in "12.1.SIGNATURE".
_PLACED_SIGNATURE = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.(.+)")


class Anthropic:
    path = "/messages"

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": api_key} if api_key else {})}

    def write(self, request: Outgoing, fields: FieldReport) -> Json:
        conversation = request.conversation
        _report_fields(conversation, fields)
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


def _report_fields(conversation: Conversation, fields: FieldReport) -> None:
    messages, name = conversation.messages, fields.spelling("messages")
    if conversation.output_format == JsonOutput():
        refuse_unsupported("response_format", fields, "json_object, only a JSON schema")
    if conversation.template_options:
        refuse_unsupported("chat_template_kwargs", fields)
    if any(message.name for message in messages):
        fields.ignore(f"{name}.name")
    if any(message.reasoning and not message.signed_reasoning for message in messages):
        fields.ignore(f"{name}.reasoning")  # only signed reasoning is taken back
    if any(image.detail not in (None, "auto") for message in messages for image in message.images):
        fields.ignore(f"{name}.content.detail")


def _blocks(message: Message) -> Iterator[Json]:
    if message.role == "assistant":
        yield from _reply_blocks(message)
    elif message.role == "tool":
        content = _parts(pieces_of(message))
        yield {"type": "tool_result", "tool_use_id": call_id(message.tool_call_id), "content": content}
    else:
        yield from _parts(pieces_of(message))


def _reply_blocks(message: Message) -> Iterator[Json]:
    characters = calls = 0  # that have been written
    for signed in message.signed_reasoning:
        signature = signed.signature
        if placed := _PLACED_SIGNATURE.fullmatch(signature):
            text_end, calls_end = max(characters, int(placed[1])), max(calls, int(placed[2]))
            yield from _text_and_calls(
                message.content[characters:text_end], message.tool_calls[calls:calls_end]
            )
            characters, calls, signature = text_end, calls_end, placed[3]
        if signed.text is None:
            yield {"type": "redacted_thinking", "data": signature}
        else:
            yield {"type": "thinking", "thinking": signed.text, "signature": signature}
    yield from _text_and_calls(message.content[characters:], message.tool_calls[calls:])


def _text_and_calls(text: str, calls: Iterable[ToolCall]) -> Iterator[Json]:
    yield from _parts([text])
    for call in calls:
        yield {"type": "tool_use", "id": call_id(call.id), "name": call.name, "input": _input(call)}


def _parts(pieces: Iterable[str | Image]) -> list[Json]:
    """A block of nothing but white space would be refused."""
    return [_part(piece) for piece in pieces if isinstance(piece, Image) or piece.strip()]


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
        last[:] = _parts([text[: declared.characters], text[declared.characters :]])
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
    if not turns or (conversation.ending == "new_reply" and turns[-1]["role"] == "assistant"):
        # The assistant's own message would be continued.
        refuse_unsupported(
            "messages", fields, "a conversation that ends without any text of a user or a tool"
        )
    return system, turns


def _tool(tool: Tool) -> Json:
    written = {
        "name": tool.name,
        "description": tool.description,
        "input_schema": parameters_of(tool),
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
    may_think = not conversation.forces_call and conversation.ending == "new_reply"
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
    thinking_tokens: Count = 0


class _Counts(EngineReply):
    """Each is a total so far, or left out."""

    input_tokens: Count | None = None  # without those that were read from the cache or written to it
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens: Count | None = None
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
        self.pieces = 0
        self._counts: dict[str, Any] = {}
        self._thinking: list[str] = []
        self._signature = ""
        self._characters = self._calls = 0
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
        self.pieces += event.type.startswith("content_block")
        match event.type:
            case "content_block_start":
                yield from self._start(event.content_block)
            case "content_block_delta":
                yield from self._add(event.delta)
            case "content_block_stop":
                if self._signature:
                    yield self._signed("".join(self._thinking), self._signature)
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
        thought = self._counts.get("output_tokens_details", {}).get("thinking_tokens", 0)
        return [], ReplyEnd(0, _END_REASONS[self._stop.stop_reason], self._stop.stop_sequence, thought)

    def _start(self, block: _Piece) -> Iterator[ReplyPart]:
        if block.type == "redacted_thinking":
            yield self._signed(None, block.data)
        elif block.type == "tool_use":
            self._calls += 1
            yield CallStart("", block.name)
            if block.input:
                yield CallArguments(json.dumps(block.input))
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
            self._characters += len(piece.text)
            yield Text(piece.text)
        if piece.partial_json:
            yield CallArguments(piece.partial_json)

    def _signed(self, text: str | None, signature: str) -> SignedReasoning:
        place = f"{self._characters}.{self._calls}." if self._characters or self._calls else ""
        return SignedReasoning(text, place + signature)
