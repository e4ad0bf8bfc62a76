"""Writes a response, as events and whole."""

import time
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import orjson

from partywall.core.conversation import SignedReasoning
from partywall.core.errors import PartywallError
from partywall.core.replies import CallArguments, CallStart, Reasoning, ReplyEnd, ReplyEvent, ReplyPart, Text
from partywall.http.protocols.common.logprobs import TokenLogprob, token_logprobs
from partywall.http.protocols.responses.items import encrypted_content, item_id, response_id
from partywall.http.protocols.responses.request import ResponseRequest
from partywall.http.protocols.responses.tools import CUSTOM_INPUT
from partywall.http.transport.errors import error_body
from partywall.http.transport.events import ServerEvent, typed_event
from partywall.http.transport.json_response import Json
from partywall.serving.kept import FinishedResponse
from partywall.serving.reply import Reply


@dataclass(frozen=True, slots=True)
class _Kind:
    """How one kind of item holds its text, and what its events are called."""

    item_type: str
    id_prefix: str
    events: str  # the name of its .delta and .done
    member: str  # of the item, for its text or its one part
    part_type: str | None = None  # None: the member is the text itself
    part_events: str = "content_part"
    part_index: str = "content_index"


_MESSAGE = _Kind("message", "msg", "output_text", "content", "output_text")
_REASONING = _Kind("reasoning", "rs", "reasoning_text", "content", "reasoning_text")
_SUMMARY = _Kind(
    "reasoning",
    "rs",
    "reasoning_summary_text",
    "summary",
    "summary_text",
    "reasoning_summary_part",
    "summary_index",
)
_FUNCTION_CALL = _Kind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _Kind("custom_tool_call", "ctc", "custom_tool_call_input", "input")


@dataclass(slots=True)
class _OpenItem:
    kind: _Kind
    head: Json
    place: Json  # the members that tie an event to it
    texts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def part(self, text: str) -> Json:
        extras = {"annotations": [], "logprobs": [*self.logprobs]} if self.kind is _MESSAGE else {}
        return {"type": self.kind.part_type, "text": text, **extras}


class ResponseWriter:
    """Each item is added, gets its deltas and is done before the next is added."""

    def __init__(
        self, request_id: str, request: ResponseRequest, reply: Reply, repeated: Json, *, store: bool
    ) -> None:
        self.id = response_id(request_id)
        self._store = store
        self._parts: dict[str, list[ReplyPart]] = {}  # of each item, by its id
        self._request_id = request_id
        self._reply = reply
        self._repeated = repeated
        self._alternatives = request.top_logprobs
        self._reasoning_kind = _SUMMARY if request.reasoning.summary else _REASONING
        self._tools = {offered.tool.name: offered for offered in request.offered}
        self._created_at = int(time.time())
        self._outcome: Json = {"status": "in_progress"}
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._logprobs: list[TokenLogprob] = []  # of tokens whose text has not come yet
        self._events: list[ServerEvent] = []
        self._sequence = count()

    def start(self) -> list[ServerEvent]:
        self._emit("response.created", response=self.response())
        self._emit("response.in_progress", response=self.response())
        return self._take_events()

    def write(self, event: ReplyEvent) -> list[ServerEvent]:
        if isinstance(event, ReplyEnd):
            self._end(event)
        else:
            self._logprobs += token_logprobs(self._reply, event.logprobs, self._alternatives)
            for part in event.parts:
                self._add(part)
        return self._take_events()

    def finished(self) -> FinishedResponse:
        return FinishedResponse(self.id, self.response(), self._parts)

    def finish(self, *, was_kept: bool) -> list[ServerEvent]:
        self._store = was_kept
        self._emit(f"response.{self._outcome['status']}", self._output, response=self.response())
        return self._take_events()

    def fail(self, error: PartywallError) -> list[ServerEvent]:
        """Some clients raise only on an error event, and others only on a response that failed."""
        detail = error_body(error)["error"]
        self._emit("error", error=detail, code=error.code, message=str(error), param=error.param)
        self._outcome = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.finish(was_kept=False)

    def response(self) -> Json:
        """As it stands."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._reply.model,
            "output": [*self._output],
            "store": self._store,
            **dict.fromkeys(["completed_at", "incomplete_details", "error", "usage"]),
            **self._outcome,
            **self._repeated,
        }

    def _add(self, part: ReplyPart) -> None:
        match part:
            case Text(text):
                self._add_text(self._opened(_MESSAGE), text)
            case Reasoning(text):
                self._add_text(self._opened(self._reasoning_kind), text)
            case SignedReasoning():
                self._opened(self._reasoning_kind).head["encrypted_content"] = encrypted_content(part)
            case CallStart() if tool := self._tools.get(part.name):
                names = {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
                self._open_item(_CUSTOM_CALL if tool.is_custom else _FUNCTION_CALL, call_id=part.id, **names)
            case CallStart():  # a provider's model may make one up, and the client is the one to tell it so
                self._open_item(_FUNCTION_CALL, call_id=part.id, name=part.name)
            case CallArguments(text) if self._open:
                self._add_text(self._open, text)
        if self._open:
            self._parts[self._open.head["id"]].append(part)

    def _opened(self, kind: _Kind) -> _OpenItem:
        if self._open and self._open.kind is kind and "encrypted_content" not in self._open.head:
            return self._open
        if kind is _MESSAGE:
            return self._open_item(kind, role="assistant")
        return self._open_item(kind, summary=[])

    def _open_item(self, kind: _Kind, **members: Any) -> _OpenItem:
        self._close("completed")
        index = len(self._output)
        head = {"id": item_id(kind.id_prefix, self._request_id, index), "type": kind.item_type, **members}
        item = self._open = _OpenItem(kind, head, {"item_id": head["id"], "output_index": index})
        self._parts[head["id"]] = []
        empty: Json = {"status": "in_progress", kind.member: [] if kind.part_type else ""}
        self._emit("response.output_item.added", output_index=index, item=head | empty)
        if kind.part_type:
            item.place[kind.part_index] = 0
            self._emit(f"response.{kind.part_events}.added", **item.place, part=item.part(""))
        return item

    def _add_text(self, item: _OpenItem, text: str) -> None:
        item.texts.append(text)
        logprobs, self._logprobs = self._logprobs, []
        if item.kind is _MESSAGE:
            item.logprobs += logprobs
            self._emit(
                "response.output_text.delta", text, logprobs, **item.place, delta=text, logprobs=logprobs
            )
        elif item.kind is not _CUSTOM_CALL:  # whose text is inside JSON, and is known only at the end
            self._emit(f"response.{item.kind.events}.delta", text, **item.place, delta=text)

    def _close(self, status: Literal["completed", "incomplete"]) -> None:
        if (item := self._open) is None:
            return
        self._open, kind, text = None, item.kind, "".join(item.texts)
        if kind is _CUSTOM_CALL:
            text = _custom_input(text)
            self._emit(f"response.{kind.events}.delta", text, **item.place, delta=text)
        if kind.part_type:
            part = item.part(text)
            logprobs = {"logprobs": part["logprobs"]} if kind is _MESSAGE else {}
            self._emit(f"response.{kind.events}.done", text, **item.place, text=text, **logprobs)
            self._emit(f"response.{kind.part_events}.done", text, **item.place, part=part)
        else:
            self._emit(f"response.{kind.events}.done", text, **item.place, **{kind.member: text})
        done = item.head | {"status": status, kind.member: [part] if kind.part_type else text}
        self._emit("response.output_item.done", text, output_index=len(self._output), item=done)
        self._output.append(done)

    def _end(self, end: ReplyEnd) -> None:
        last = self._open or self._opened(_MESSAGE)  # clients expect an item, even an empty one
        is_cut_call = last.kind.part_type is None and end.reason != "tool_calls"
        cut_by = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(end.reason)
        self._close("incomplete" if cut_by or is_cut_call else "completed")
        usage = self._reply.usage
        if cut_by:
            self._outcome = {"status": "incomplete", "incomplete_details": {"reason": cut_by}}
        else:
            self._outcome = {"status": "completed", "completed_at": int(time.time())}
        self._outcome["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }

    def _emit(self, kind: str, /, *generated: str | list[Any], **members: Any) -> None:
        self._events.append(typed_event(kind, generated, sequence_number=next(self._sequence), **members))

    def _take_events(self) -> list[ServerEvent]:
        events, self._events = self._events, []
        return events


def _custom_input(arguments: str) -> str:
    """What the model wrote, if that isn't the one string that it was asked for."""
    try:
        members = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return arguments
    text = members.get(CUSTOM_INPUT) if isinstance(members, dict) and len(members) == 1 else None
    return text if isinstance(text, str) else arguments
