"""One choice of a chat reply, as the wire shows it."""

import secrets
from collections.abc import Sequence

from partywall.api.generation.replies import Json
from partywall.core.jobs import Delta, Ending, Event
from partywall.text.reply import Piece, ReplyReader
from partywall.text.vocabulary import Vocabulary


class ChatWriter:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, reader: ReplyReader, vocabulary: Vocabulary, logprobs: bool) -> None:
        self._reader = reader
        self._vocabulary = vocabulary
        self._wants_logprobs = logprobs
        self._opened = False
        self._calls = 0

    def chunks(self, event: Event) -> list[Json]:
        empty = {"index": event.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks = [] if self._opened else [empty | {"delta": {"role": "assistant", "content": ""}}]
        self._opened = True
        if isinstance(event, Ending):
            if delta := self._delta(self._reader.finish()):
                chunks.append(empty | {"delta": delta})
            chunks.append(empty | {"finish_reason": self._reason(event)})
        elif (delta := self._delta(self._reader.feed(event.text))) or event.logprobs:
            chunks.append(empty | {"delta": delta or {"content": ""}, "logprobs": self._logprobs([event])})
        return chunks

    def whole(self, deltas: Sequence[Delta], ending: Ending) -> Json:
        pieces = self._reader.feed("".join(delta.text for delta in deltas))
        message = self._delta([*pieces, *self._reader.finish()])
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "index": ending.choice,
            "message": {"role": "assistant", "content": None if self._calls else "", **message},
            "logprobs": self._logprobs(deltas),
            "finish_reason": self._reason(ending),
        }

    def _reason(self, ending: Ending) -> str:
        """Clients run what they get with "tool_calls", so that is never said of a reply that was cut."""
        return "tool_calls" if ending.reason == "stop" and self._reader.called else ending.reason

    def _delta(self, pieces: Sequence[Piece]) -> Json:
        delta: Json = {}
        for kind, text in pieces:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append({"index": self._calls, **call})
                self._calls += 1
            elif kind == "arguments":
                continued = {"index": self._calls - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
            else:
                key = "reasoning_content" if kind == "reasoning" else "content"
                delta[key] = delta.get(key, "") + text
        return delta

    def _logprobs(self, deltas: Sequence[Delta]) -> Json | None:
        if not self._wants_logprobs:
            return None
        content = [
            self._token(chosen.token_id, chosen.value)
            | {"top_logprobs": [self._token(*top) for top in chosen.top]}
            for delta in deltas
            for chosen in delta.logprobs
        ]
        return {"content": content}

    def _token(self, token_id: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {
            "token": vocabulary.label(token_id),
            "logprob": logprob,
            "bytes": list(vocabulary.visible(token_id)),
        }
