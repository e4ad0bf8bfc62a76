"""What a description of a reply format holds. Its strings are regular expressions over text and marks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from partywall.text.replies.scanner import NEVER, Reading, Scanner
from partywall.text.replies.values import to_json
from partywall.text.replies.writer import ReplyWriter


@dataclass(frozen=True, slots=True)
class Span:
    opener: str
    closer: str


class Syntax(Protocol):
    """How one call is written, after what leads up to it."""

    def read(self, scanner: Scanner, writer: ReplyWriter, name: str) -> Reading[bool]:
        """Returns whether it was a whole call. `name` is empty if the call itself holds that."""


@dataclass(frozen=True, slots=True)
class Calls:
    """Each pattern that leads up to a call may capture its `name`."""

    syntax: Syntax
    first: str = NEVER  # leads up to a call, anywhere in the answer
    bare: str = NEVER  # does so only as the answer opens
    following: str = NEVER  # leads from one call to the next
    last: str = ""  # stands after the last of them


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    marks: tuple[str, ...] = ()  # all that its patterns use
    calls: Calls | None = None
    reasoning: Span | None = None  # beside the tags that any model may open with
    frames: str = NEVER  # what stands around content, and is no part of it
    header: str = ""  # marks and text with which a prompt ends, if the reply goes on from there
    end_tokens: tuple[str, ...] = ()  # checkpoints don't always list those that end a call
    answer_opener: str = ""  # after the prompt, this leaves no room for anything but content
    reasoning_closer: str = ""  # ends reasoning that the prompt has opened
    signs: tuple[str, ...] = ()  # a template that shows no calls has this format if it holds all of these
    call_id: Callable[[str, str, int], str] = lambda given, name, index: given  # as its templates need them
    written: str = ""  # a call to NAME with ARGUMENTS, for a template that shows no tools or no calls
    write_arguments: Callable[[Any], str] = to_json
