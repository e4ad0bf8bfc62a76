"""A reply in progress, in the events that every protocol writes."""

import secrets
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from partywall.core.conversation import Message, SignedReasoning, ToolCall
from partywall.core.jobs import Delta, Ending, Event, Generation, Logprob, Usage, total_usage
from partywall.core.relay import RelayedEvent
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
from partywall.text.replies.reader import Finish, ReplyReader
from partywall.text.replies.writer import Piece
from partywall.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class WholeChoice:
    message: Message
    logprobs: Sequence[Logprob]
    prompt_logprobs: Sequence[Logprob]
    end: ReplyEnd


class Reply(ABC):
    """Iterate over it for the events of all its choices, or `collect` them. A failure raises."""

    model: str
    vocabulary: Vocabulary  # of its logprobs, so a reply that can have none has none

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """So far. Some backends give their counts only at the end."""

    @abstractmethod
    async def __anext__(self) -> ReplyEvent: ...

    def __aiter__(self) -> Self:
        return self

    async def collect(self) -> list[WholeChoice]:
        deltas: defaultdict[int, list[ReplyDelta]] = defaultdict(list)
        choices = {}
        async for event in self:
            if isinstance(event, ReplyDelta):
                deltas[event.choice].append(event)
            else:
                choices[event.choice] = _whole(deltas[event.choice], event)
        return [choices[index] for index in range(len(choices))]


class RelayedReply(Reply):
    """A provider's, which comes already read."""

    def __init__(self, model: str, first: RelayedEvent, rest: AsyncIterator[RelayedEvent]) -> None:
        self.model = model
        self._first: RelayedEvent | None = first
        self._rest = rest
        self._usage = first.usage

    @property
    def usage(self) -> Usage:
        return self._usage

    async def __anext__(self) -> ReplyEvent:
        relayed, self._first = self._first or await anext(self._rest), None
        self._usage = relayed.usage
        return relayed.event


class TokenReply(Reply):
    """A generator's text, read into reasoning, content and calls."""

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
        return total_usage(self._job, self._usage)

    async def __anext__(self) -> ReplyEvent:
        while not self._unread:
            self._unread += self._read(await anext(self._rest))
        return self._unread.popleft()

    def _read(self, event: Event) -> Iterator[ReplyEvent]:
        index = event.choice
        reader = self._readers[index] if self._readers else None
        self._usage[index] = event.usage
        if isinstance(event, Delta):
            parts = self._feed(reader, event) if reader else (Text(event.text),) * bool(event.text)
            yield ReplyDelta(index, parts, event.logprobs, event.prompt_logprobs)
            return
        if reader and (rest := reader.finish(_finish(event))):
            yield ReplyDelta(index, _parts(rest))
        called = reader and reader.called and event.reason == "stop"
        yield ReplyEnd(
            index, "tool_calls" if called else event.reason, event.stop_string, self._reasoning_tokens[index]
        )

    def _feed(self, reader: ReplyReader, delta: Delta) -> tuple[ReplyPart, ...]:
        was_reasoning = reader.is_reasoning
        pieces = reader.feed(delta.text, delta.controls)
        if was_reasoning or reader.is_reasoning or (pieces and pieces[0].kind == "reasoning"):
            self._reasoning_tokens[delta.choice] = delta.usage.output_tokens
        return _parts(pieces)


def _finish(ending: Ending) -> Finish:
    if ending.reason == "length":
        return "length"
    return "stop_string" if ending.stop_string else "end_token"


def as_message(parts: Iterable[ReplyPart]) -> Message:
    """The assistant's turn that these parts come to."""
    content, reasoning, signed = [], [], []
    calls: list[tuple[CallStart, list[str]]] = []
    for part in parts:
        match part:
            case Text():
                content.append(part.text)
            case Reasoning():
                reasoning.append(part.text)
            case SignedReasoning():
                signed.append(part)
            case CallStart():
                calls.append((part, []))
            case CallArguments():
                calls[-1][1].append(part.text)
    tool_calls = tuple(ToolCall(start.id, start.name, "".join(arguments)) for start, arguments in calls)
    return Message(
        "assistant",
        "".join(content),
        reasoning="".join(reasoning),
        tool_calls=tool_calls,
        signed_reasoning=tuple(signed),
    )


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
