"""OpenAI's chat API, which most other providers and servers speak too."""

import hmac
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from partywall.config.provider import ProviderConfig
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
from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.relay import as_json
from partywall.core.replies import CallArguments, CallStart, EndReason, Reasoning, ReplyEnd, ReplyPart, Text
from partywall.link import EngineReply, Final, Unready, bearer, parse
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

_SAMPLING = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "stop")
# Their reasoning models refuse max_tokens. Several other servers ignore its successor, in silence.
_NEWER_HOSTS = (".openai.com", ".azure.com")
_END_REASONS: dict[str, EndReason] = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
}
_GEMINI = "gemini:"  # opens a signature that Gemini puts on a call, and that we carry as redacted reasoning


class OpenAi:
    path = "/chat/completions"

    def __init__(self, config: ProviderConfig) -> None:
        is_newer = (urlsplit(config.url).hostname or "").endswith(_NEWER_HOSTS)
        self._max_tokens = config.max_tokens_field or ("max_completion_tokens" if is_newer else "max_tokens")
        self._explicit_breakpoints = config.explicit_breakpoints

    def headers(self, api_key: str | None) -> dict[str, str]:
        return bearer(api_key)

    def write(self, request: Outgoing, fields: FieldReport) -> Json:
        conversation = request.conversation
        if conversation.ending == "continue":
            refuse_unsupported("messages", fields, "a last message to continue")
        if not any(map(_gemini_signature, conversation.messages)):
            fields.ignore_signatures()
        messages = [_message(message, request.image_key) for message in _images_apart(conversation.messages)]
        if self._explicit_breakpoints and request.declared.messages:
            _add_breakpoint(messages[request.declared.messages - 1], request.declared.characters)
        body = {
            "messages": messages,
            self._max_tokens: request.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **sampling_members(request.sampling, {name: name for name in _SAMPLING}, fields),
            **_tools(conversation),
        }
        if isinstance(conversation.output_format, JsonOutput):
            body["response_format"] = _response_format(conversation.output_format, request.schema_name)
        if effort := _effort(conversation, fields):
            body["reasoning_effort"] = effort
        if conversation.template_options:
            body["chat_template_kwargs"] = conversation.template_options
        return body

    def reader(self) -> "_Reader":
        return _Reader()


def _images_apart(messages: Iterable[Message]) -> Iterator[Message]:
    """A tool's result can hold only text here, so its images follow the results, as a user's message."""
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        yield from group
        images = [Image(image.url, 0, image.detail) for message in group for image in message.images]
        if are_results and images:
            yield Message("user", images=tuple(images))


def _message(message: Message, image_key: bytes | None) -> Json:
    written: Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        return written | {"tool_call_id": call_id(message.tool_call_id)}
    if message.images:
        written["content"] = [_part(piece, image_key) for piece in pieces_of(message)]
    if message.name:
        written["name"] = message.name
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.tool_calls:
        written["tool_calls"] = [_call(call) for call in message.tool_calls]
        if signature := _gemini_signature(message):
            written["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
    return written


def _part(piece: str | Image, image_key: bytes | None) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    part: Json = {"type": "image_url", "image_url": {"url": piece.url}}
    if piece.detail:
        part["image_url"]["detail"] = piece.detail
    if image_key:  # vLLM would key it by its content alone, whatever the salt
        part["uuid"] = hmac.digest(image_key, piece.url.encode(), "sha256").hex()
    return part


def _call(call: ToolCall) -> Json:
    arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments).decode()
    return {
        "id": call_id(call.id),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _gemini_signature(message: Message) -> str | None:
    signatures = (signed.signature for signed in message.signed_reasoning)
    return next((each.removeprefix(_GEMINI) for each in signatures if each.startswith(_GEMINI)), None)


def _add_breakpoint(message: Json, characters: int) -> None:
    declared, rest = message["content"][:characters], message["content"][characters:]
    message["content"] = [{"type": "text", "text": declared, "prompt_cache_breakpoint": {"mode": "explicit"}}]
    if rest:
        message["content"].append({"type": "text", "text": rest})


def _tools(conversation: Conversation) -> Json:
    if not conversation.tools:
        return {}
    members: Json = {"tools": [_tool(tool) for tool in conversation.tools]}
    if isinstance(choice := conversation.tool_choice, NamedTool):
        members["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice != "auto":
        members["tool_choice"] = choice
    if not conversation.parallel_tool_calls:
        members["parallel_tool_calls"] = False
    return members


def _tool(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": parameters_of(tool),
    }
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _response_format(output: JsonOutput, name: str) -> Json:
    if output.schema is None:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": {"name": name, "schema": output.schema, "strict": output.strict},
    }


def _effort(conversation: Conversation, fields: FieldReport) -> str | None:
    """An effort is this API's only switch."""
    asked = conversation.reasoning
    if asked.budget is not None:
        fields.ignore(fields.spelling("thinking_budget"))
    if asked.mode == "off":
        if asked.effort not in (None, "none"):
            fields.ignore(fields.spelling("reasoning_effort"))
        return "none"
    if asked.mode == "auto" and not asked.effort:  # a model that doesn't reason would refuse any effort
        fields.ignore("thinking")
    return asked.effort or ("medium" if asked.mode == "on" else None)


class _Function(EngineReply):
    name: str | None = None
    arguments: str | None = None


class _Call(EngineReply):
    index: int | None = None  # Gemini gives none
    id: str | None = None
    function: _Function = _Function()
    extra_content: dict[str, dict[str, Any]] | None = None


class _Delta(EngineReply):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(EngineReply):
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _Details(EngineReply):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Counts(EngineReply):
    prompt_tokens: Count
    completion_tokens: Count
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek's


class _Chunk(EngineReply):
    choices: list[_Choice] | None = None
    usage: _Counts | None = None
    error: Any = None


class _Reader:
    """The pieces of parallel calls may come mixed, so all that follows the first call waits for the end."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.pieces = 0
        self._reasoning_tokens = 0
        self._is_refusal = False
        self._finish_reason: str | None = None
        self._calls: list[tuple[_Call, list[ReplyPart]]] = []  # how each began, and its parts that wait
        self._later: list[ReplyPart] = []

    def read(self, event: bytes) -> Iterator[ReplyPart]:
        chunk = parse(_Chunk, event)
        if chunk.error:
            raise reported_in_stream(event)
        if chunk.usage:
            self._count(chunk.usage)
        for choice in chunk.choices or ():
            self._finish_reason = choice.finish_reason or self._finish_reason
            self._is_refusal |= bool(choice.delta.refusal)
            self.pieces += bool(choice.delta.tool_calls or any(_texts(choice.delta)))
            if self._calls:
                self._later += _texts(choice.delta)
            else:
                yield from _texts(choice.delta)
            for piece in choice.delta.tool_calls or ():
                yield from self._read_call(piece)

    def finish(self) -> tuple[list[ReplyPart], ReplyEnd]:
        if self._finish_reason is None:
            raise Unready("ended its stream before the reply was whole")
        if self._finish_reason not in _END_REASONS:  # such as abort, or insufficient_system_resource
            raise Unready("gave up on the reply")
        reason = "content_filter" if self._is_refusal else _END_REASONS[self._finish_reason]
        waiting = [part for _, parts in self._calls for part in parts]
        return [*waiting, *self._later], ReplyEnd(0, reason, reasoning_tokens=self._reasoning_tokens)

    def _read_call(self, piece: _Call) -> Iterator[ReplyPart]:
        known = [parts for first, parts in self._calls if _continues(first, piece)]
        if known:
            parts = known[-1]
        elif piece.function.name:
            signature = (piece.extra_content or {}).get("google", {}).get("thought_signature")
            parts = [SignedReasoning(None, f"{_GEMINI}{signature}")] if signature else []
            parts.append(CallStart("", piece.function.name))
            self._calls.append((piece, parts))
        else:
            raise Final("sent a call that has no name")
        if piece.function.arguments:
            parts.append(CallArguments(piece.function.arguments))
        if parts is self._calls[0][1]:
            yield from parts
            parts.clear()

    def _count(self, counts: _Counts) -> None:
        prompt = counts.prompt_tokens_details or _Details()
        output = counts.completion_tokens_details or _Details()
        self.usage = Usage(
            prompt_tokens=counts.prompt_tokens,
            cached_tokens=prompt.cached_tokens or counts.prompt_cache_hit_tokens or 0,
            output_tokens=counts.completion_tokens,
            cache_write_tokens=prompt.cache_write_tokens or 0,
        )
        self._reasoning_tokens = output.reasoning_tokens or 0


def _continues(first: _Call, piece: _Call) -> bool:
    """Some servers give each call the same index, some give none, and some repeat a name in each piece."""
    if piece.index != first.index:
        return False
    if not piece.function.name:
        return True
    return (
        piece.id == first.id
        if piece.id
        else piece.index is not None and piece.function.name == first.function.name
    )


def _texts(delta: _Delta) -> Iterator[ReplyPart]:
    if reasoning := delta.reasoning_content or delta.reasoning:
        yield Reasoning(reasoning)
    if text := delta.content or delta.refusal:
        yield Text(text)
