"""A reply in progress: a backend's text, read into reasoning, content and calls."""

import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from partywall.core.conversation import Message, ToolCall
from partywall.core.jobs import Delta, Event, Generation, Logprob, Usage, total_usage
from partywall.core.replies import (
    CallArguments,
    CallStart,
    Reasoning,
    ReplyDelta,
    ReplyEnd,
    ReplyEvent,
    ReplyPart,
    Text,
)
from partywall.serving.catalog import ServedGenerator
from partywall.text.reply import Piece, ReplyReader


@dataclass(frozen=True, slots=True)
class WholeChoice:
    message: Message
    logprobs: Sequence[Logprob]
    prompt_logprobs: Sequence[Logprob]
    end: ReplyEnd


class Reply:
    """Iterate over it for the events of all its choices, or `collect` them. A failure raises."""

    def __init__(
        self,
        model: ServedGenerator,
        job: Generation,
        first: Event,
        rest: AsyncIterator[Event],
        new_reader: Callable[[], ReplyReader] | None,
    ) -> None:
        self.model = model.name
        self.vocabulary = model.tokenizer.vocabulary
        self.prompts = job.prompts
        self._job = job
        self._rest = rest
        self._readers = [new_reader() for _ in range(job.choices)] if new_reader else None
        self._usage: dict[int, Usage] = {}
        self._reasoning_tokens = [0] * job.choices
        self._unread = deque(self._read(first))

    @property
    def usage(self) -> Usage:
        """So far. Some engines give the count of cached tokens only at the end."""
        return total_usage(self._job, self._usage)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ReplyEvent:
        while not self._unread:
            self._unread += self._read(await anext(self._rest))
        return self._unread.popleft()

    async def collect(self) -> list[WholeChoice]:
        deltas: list[list[ReplyDelta]] = [[] for _ in range(self._job.choices)]
        choices = {}
        async for event in self:
            if isinstance(event, ReplyDelta):
                deltas[event.choice].append(event)
            else:
                choices[event.choice] = _whole(deltas[event.choice], event)
        return [choices[index] for index in range(len(deltas))]

    def _read(self, event: Event) -> Iterator[ReplyEvent]:
        index = event.choice
        reader = self._readers[index] if self._readers else None
        self._usage[index] = event.usage
        if isinstance(event, Delta):
            parts = self._feed(reader, event) if reader else (Text(event.text),) * bool(event.text)
            yield ReplyDelta(index, parts, event.logprobs, event.prompt_logprobs)
            return
        if reader and (rest := reader.finish()):
            yield ReplyDelta(index, _parts(rest))
        called = reader and reader.called and event.reason == "stop"
        yield ReplyEnd(
            index, "tool_calls" if called else event.reason, event.stop_string, self._reasoning_tokens[index]
        )

    def _feed(self, reader: ReplyReader, delta: Delta) -> tuple[ReplyPart, ...]:
        was_reasoning = reader.is_reasoning
        pieces = reader.feed(delta.text)
        if was_reasoning or reader.is_reasoning or (pieces and pieces[0].kind == "reasoning"):
            self._reasoning_tokens[delta.choice] = delta.usage.output_tokens
        return _parts(pieces)


def as_message(parts: Iterable[ReplyPart]) -> Message:
    """The assistant's turn that these parts come to."""
    content, reasoning = [], []
    calls: list[tuple[CallStart, list[str]]] = []
    for part in parts:
        match part:
            case Text():
                content.append(part.text)
            case Reasoning():
                reasoning.append(part.text)
            case CallStart():
                calls.append((part, []))
            case CallArguments():
                calls[-1][1].append(part.text)
    tool_calls = tuple(ToolCall(start.id, start.name, "".join(arguments)) for start, arguments in calls)
    return Message("assistant", "".join(content), reasoning="".join(reasoning), tool_calls=tool_calls)


def _whole(deltas: Sequence[ReplyDelta], end: ReplyEnd) -> WholeChoice:
    return WholeChoice(
        message=as_message(part for delta in deltas for part in delta.parts),
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        prompt_logprobs=[logprob for delta in deltas for logprob in delta.prompt_logprobs],
        end=end,
    )


def _parts(pieces: Iterable[Piece]) -> tuple[ReplyPart, ...]:
    return tuple(_PARTS[kind](text) for kind, text in pieces)


_PARTS: dict[str, Callable[[str], ReplyPart]] = {
    "content": Text,
    "reasoning": Reasoning,
    "call": lambda name: CallStart(f"call_{secrets.token_hex(12)}", name),
    "arguments": CallArguments,
}
