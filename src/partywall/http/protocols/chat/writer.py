"""Writes a chat reply, whole or in chunks."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from partywall.core.conversation import GenerationSettings, SignedReasoning
from partywall.core.jobs import Logprob
from partywall.core.replies import (
    CallArguments,
    CallStart,
    EndReason,
    Reasoning,
    ReplyDelta,
    ReplyEnd,
    ReplyEvent,
    Text,
)
from partywall.http.protocols.common.choices import ChoiceChunk, ChoicesReply, ChoicesUsage
from partywall.http.protocols.common.logprobs import (
    PromptLogprobs,
    TokenLogprob,
    prompt_logprobs,
    token_logprobs,
)
from partywall.http.protocols.common.thinking import RedactedThinkingContent, ThinkingContent, thinking_block
from partywall.http.transport.json_response import Json
from partywall.serving.reply import Reply, WholeChoice

_REASONING_KEYS = ("reasoning_content", "reasoning")  # clients read one or the other


class ChatWriter:
    def __init__(self, reply: Reply, settings: GenerationSettings) -> None:
        self._reply = reply
        self._settings = settings
        self._calls: dict[int, int] = {}  # how many each choice has begun, once it has had a chunk
        self._thinking_blocks = count()

    def whole(self, choices: Sequence[WholeChoice]) -> Json:
        body: Json = {"choices": [self._whole(choice) for choice in choices]}
        if (alternatives := self._settings.prompt_logprobs) is not None:
            body["prompt_logprobs"] = prompt_logprobs(self._reply, choices[0].prompt_logprobs, alternatives)
        return body

    def chunks(self, event: ReplyEvent) -> list[ChoiceChunk]:
        empty = {"index": event.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks: list[ChoiceChunk] = []
        if event.choice not in self._calls:
            self._calls[event.choice] = 0
            chunks.append((empty | {"delta": {"role": "assistant", "content": ""}}, []))
        if isinstance(event, ReplyEnd):
            chunks.append((empty | {"finish_reason": event.reason}, []))
        elif event.parts or event.logprobs:
            delta, logprobs = self._delta(event) or {"content": ""}, self._logprobs(event.logprobs)
            chunks.append((empty | {"delta": delta, "logprobs": logprobs}, _generated(delta, logprobs)))
        return chunks

    def _whole(self, choice: WholeChoice) -> Json:
        reply = choice.message
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, reply.reasoning)
        if reply.signed_reasoning:
            message["thinking_blocks"] = [thinking_block(signed) for signed in reply.signed_reasoning]
        if reply.tool_calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        return {
            "index": choice.end.choice,
            "message": message,
            "logprobs": self._logprobs(choice.logprobs),
            "finish_reason": choice.end.reason,
        }

    def _delta(self, event: ReplyDelta) -> Json:
        delta: Json = {}
        for part in event.parts:
            calls = self._calls[event.choice]
            match part:
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    delta |= dict.fromkeys(_REASONING_KEYS, delta.get("reasoning", "") + text)
                case SignedReasoning():  # clients join the items of a list by their index
                    block = {"index": next(self._thinking_blocks), **thinking_block(part)}
                    delta.setdefault("thinking_blocks", []).append(block)
                case CallStart():
                    delta.setdefault("tool_calls", []).append(
                        {"index": calls, **_call(part.id, part.name, "")}
                    )
                    self._calls[event.choice] += 1
                case CallArguments(text):
                    continued = {"index": calls - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        if self._settings.logprobs is None:
            return None
        return {
            "content": token_logprobs(self._reply, logprobs, self._settings.logprobs),
            "refusal": None,
        }


def _call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _generated(delta: Json, logprobs: Json | None) -> list[Any]:
    texts = [delta.get(key, "") for key in ("content", *_REASONING_KEYS)]
    arguments = [call["function"]["arguments"] for call in delta.get("tool_calls", ())]
    return [*filter(None, texts), *arguments, *([logprobs["content"]] if logprobs else ())]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class ReplyFunction(TypedDict):
    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
    thinking_blocks: NotRequired[list[ThinkingContent | RedactedThinkingContent]]
    tool_calls: NotRequired[list[ReplyToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: EndReason


class ChatCompletion(ChoicesReply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]
    usage: ChoicesUsage


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    reasoning: str
    thinking_blocks: list[dict[str, Any]]
    tool_calls: list[ToolCallDelta]


class ChatChunkChoice(TypedDict):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: EndReason | None


class ChatCompletionChunk(ChoicesReply):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[ChoicesUsage]
