"""What a model answers, in no protocol's spelling. Each choice gives deltas and then one end."""

from dataclasses import dataclass, field
from typing import Literal

from partywall.core.conversation import SignedReasoning
from partywall.core.jobs import Logprob


@dataclass(frozen=True, slots=True)
class Text:
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the JSON of the call that started last."""

    text: str = field(repr=False)


# A SignedReasoning ends the Reasoning before it, and has all of its text again.
ReplyPart = Text | Reasoning | SignedReasoning | CallStart | CallArguments

EndReason = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(frozen=True, slots=True)
class ReplyDelta:
    """What some tokens add to a choice. A token that completes no character adds no part."""

    choice: int
    parts: tuple[ReplyPart, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()  # from the second prompt token on; whole, in the first delta


@dataclass(frozen=True, slots=True)
class ReplyEnd:
    choice: int
    # Clients run what they get with "tool_calls", so that is never said of a call that was cut.
    reason: EndReason
    stop_string: str | None = field(default=None, repr=False)  # the one that ended it
    reasoning_tokens: int = 0


ReplyEvent = ReplyDelta | ReplyEnd
