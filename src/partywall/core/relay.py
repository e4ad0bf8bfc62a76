"""What a provider is asked to do, and what it answers. It takes text, which only it can count."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import ceil

import orjson

from partywall.core.conversation import Conversation, JsonOutput, Message, Tool
from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Sampling, Usage
from partywall.core.replies import ReplyEvent
from partywall.core.scope import Scope

BYTES_PER_TOKEN = 4
MESSAGE_TOKENS = 8
IMAGE_TOKENS = 1600

_ADDED_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Estimate:
    """The size of some input, without its model's tokenizer."""

    likely: int  # tokens. Limits reserve this, until the provider has counted
    least: int  # its words, since a token doesn't span a space

    @property
    def most(self) -> int:
        """A token for each byte, and some for a marker. Budgets reserve this."""
        return self.likely * BYTES_PER_TOKEN + _ADDED_TOKENS


@dataclass(frozen=True, slots=True, kw_only=True)
class RelayedChat:
    scope: Scope
    conversation: Conversation
    size: Estimate
    max_tokens: int
    sampling: Sampling = Sampling()


@dataclass(frozen=True, slots=True, kw_only=True)
class RelayedEmbedding:
    scope: Scope
    texts: Sequence[str] = field(repr=False)
    size: Estimate
    dimensions: int | None = None


Relayed = RelayedChat | RelayedEmbedding


@dataclass(frozen=True, slots=True)
class RelayedEvent:
    event: ReplyEvent
    usage: Usage  # what the provider has counted so far, which may be nothing until the end


@dataclass(frozen=True, slots=True)
class MessagePrefix:
    """A declared prefix, as a provider is sent it."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    audience: frozenset[str] | None = None  # None is every tenant


def estimate_texts(texts: Iterable[str]) -> Estimate:
    size = words = 0
    for text in texts:
        size += len(text.encode())
        words += len(text.split())
    return Estimate(ceil(size / BYTES_PER_TOKEN), words)


def estimate(conversation: Conversation) -> Estimate:
    """A provider may leave out tools, schemas and earlier reasoning, so `least` counts none of those."""
    messages = conversation.messages
    content = estimate_texts(message.content for message in messages)
    framing = sum(MESSAGE_TOKENS + IMAGE_TOKENS * len(message.images) for message in messages)
    return Estimate(
        content.likely + estimate_texts(_optional_texts(conversation)).likely + framing, content.least
    )


def texts_of(job: Relayed) -> Iterable[str]:
    if isinstance(job, RelayedEmbedding):
        return job.texts
    return chain(_optional_texts(job.conversation), (each.content for each in job.conversation.messages))


def as_json(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # of all that it has parsed, orjson refuses to write only deep nesting
        raise InvalidRequest("A tool, a schema or a call's arguments nest too deeply.") from None


def _optional_texts(conversation: Conversation) -> Iterator[str]:
    if conversation.tools:
        yield as_json(conversation.tools).decode()
    if isinstance(conversation.output_format, JsonOutput):
        yield as_json(conversation.output_format.schema).decode()
    for message in conversation.messages:
        yield message.name or ""
        # The text of signed reasoning may be a summary, or left out. All of it is in the signature.
        yield "".join(signed.signature for signed in message.signed_reasoning) or message.reasoning
        if message.tool_calls:
            yield as_json(message.tool_calls).decode()


@dataclass(slots=True)
class Bill:
    """What is known so far of a provider's charge for one request."""

    attempts: int = 0  # that went out, and that it has not turned away
    counted: Usage | None = None  # once its reply is whole, even if that reply then proves to be no good
