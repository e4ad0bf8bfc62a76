"""Writes a Messages reply, as events and whole."""

from typing import Any, Literal, NotRequired

import orjson
from typing_extensions import TypedDict

from partywall.core.conversation import SignedReasoning
from partywall.core.replies import CallArguments, CallStart, Reasoning, ReplyEnd, ReplyEvent, ReplyPart, Text
from partywall.http.protocols.common.thinking import (
    UNSIGNED,
    RedactedThinkingContent,
    ThinkingContent,
    thinking_block,
)
from partywall.http.transport.events import ServerEvent, typed_event
from partywall.http.transport.json_response import Json
from partywall.serving.reply import Reply

PING = typed_event("ping")


class MessageWriter:
    """A call is held until it is whole, since clients run every tool_use block, whatever the stop reason."""

    def __init__(self, message_id: str, reply: Reply, max_tokens: int) -> None:
        self._id = message_id
        self._reply = reply
        self._max_tokens = max_tokens
        self._blocks: list[Json] = []  # those that are closed
        self._open: Literal["text", "thinking"] | CallStart | None = None
        self._texts: list[str] = []  # of what is open
        self._stop: Json = {
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
            "container": None,
        }
        self._events: list[ServerEvent] = []

    def start(self) -> list[ServerEvent]:
        return [typed_event("message_start", message=self.message())]

    def write(self, event: ReplyEvent) -> list[ServerEvent]:
        if isinstance(event, ReplyEnd):
            self._end(event)
        else:
            for part in event.parts:
                self._add(part)
        events, self._events = self._events, []
        return events

    def message(self) -> Json:
        """As it stands."""
        usage = self._usage() | {"cache_creation": None, "service_tier": None, "inference_geo": None}
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._reply.model}
        return {**head, "content": [*self._blocks], **self._stop, "usage": usage}

    def _add(self, part: ReplyPart) -> None:
        match part:
            case Text(text):
                self._add_text("text", text)
            case Reasoning(text):
                self._add_text("thinking", text)
            case SignedReasoning(None):
                self._close()
                self._emit("content_block_start", content_block=thinking_block(part))
                self._finish({**thinking_block(part)})
            case SignedReasoning():
                if self._open != "thinking":  # it was signed and not shown
                    self._add_text("thinking", "")
                self._close(part.signature)
            case CallStart():
                self._close()
                self._open = part
            case CallArguments(text):
                self._texts.append(text)

    def _add_text(self, kind: Literal["text", "thinking"], text: str) -> None:
        if self._open != kind:
            self._close()
            self._open = kind
            self._emit("content_block_start", content_block=_block(kind, ""))
        self._texts.append(text)
        self._emit("content_block_delta", text, delta={"type": f"{kind}_delta", kind: text})

    def _close(self, signature: str = UNSIGNED) -> None:
        opened, text = self._open, "".join(self._texts)
        self._open, self._texts = None, []
        if isinstance(opened, CallStart):
            self._close_call(opened, text)
        elif opened:
            if opened == "thinking":
                self._emit("content_block_delta", delta={"type": "signature_delta", "signature": signature})
            self._finish(_block(opened, text) | ({"signature": signature} if opened == "thinking" else {}))

    def _close_call(self, call: CallStart, arguments: str) -> None:
        if not _is_object(arguments):  # it was cut or is broken, so it is only what the model wrote
            self._add_text("text", f'{{"name": "{call.name}", "arguments": {arguments}')
            self._close()
            return
        block = {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": {},
            "caller": {"type": "direct"},
        }
        self._emit("content_block_start", content_block=block)
        self._emit(
            "content_block_delta", arguments, delta={"type": "input_json_delta", "partial_json": arguments}
        )
        self._finish(block | {"input": orjson.Fragment(arguments)})

    def _finish(self, block: Json) -> None:
        self._emit("content_block_stop")
        self._blocks.append(block)

    def _end(self, end: ReplyEnd) -> None:
        if not self._blocks and not self._open:  # clients read the first block without looking
            self._add_text("text", "")
        self._close()
        if end.reason == "length":
            is_short = self._reply.usage.output_tokens < self._max_tokens
            self._stop["stop_reason"] = "model_context_window_exceeded" if is_short else "max_tokens"
        elif end.reason == "content_filter":
            self._stop["stop_reason"] = "refusal"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            self._stop["stop_reason"] = "tool_use"
        elif end.stop_string:
            self._stop |= {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        else:
            self._stop["stop_reason"] = "end_turn"
        self._events += [
            typed_event("message_delta", delta=self._stop, usage=self._usage()),
            typed_event("message_stop"),
        ]

    def _emit(self, kind: str, *generated: str, **members: Any) -> None:
        self._events.append(typed_event(kind, generated, index=len(self._blocks), **members))

    def _usage(self) -> Json:
        usage = self._reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": None,
            "server_tool_use": None,
        }


def _block(kind: Literal["text", "thinking"], text: str) -> Json:
    return {"type": kind, kind: text, **({"citations": []} if kind == "text" else {"signature": ""})}


def _is_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


class TextContent(TypedDict):
    type: Literal["text"]
    text: str
    citations: list[Any]


class ToolUseContent(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: dict[str, str]


class MessageUsage(TypedDict):
    """`input_tokens` leaves out those that were read from the cache, or written to it."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: None
    server_tool_use: None
    cache_creation: NotRequired[None]
    service_tier: NotRequired[None]
    inference_geo: NotRequired[None]


class MessageStop(TypedDict):
    stop_reason: (
        Literal[
            "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use", "refusal"
        ]
        | None
    )
    stop_sequence: str | None
    stop_details: None
    container: None


class AssistantMessage(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextContent | ThinkingContent | RedactedThinkingContent | ToolUseContent]
    usage: MessageUsage


class BlockDelta(TypedDict):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    partial_json: NotRequired[str]


class MessagesEvent(TypedDict):
    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
        "ping",
    ]
    message: NotRequired[AssistantMessage]
    index: NotRequired[int]
    content_block: NotRequired[TextContent | ThinkingContent | RedactedThinkingContent | ToolUseContent]
    delta: NotRequired[BlockDelta | MessageStop]
    usage: NotRequired[MessageUsage]
