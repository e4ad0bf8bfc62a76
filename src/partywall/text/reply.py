"""Splits a chat reply into reasoning, content and tool calls, as it comes.

The result never depends on where the text was divided. What looks like a call and isn't one stays content.
"""

import re
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import orjson

from partywall.text.calls import FORCED, CallFormat
from partywall.text.output import start_of_partial_match

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "maybe", "begun"]  # "begun": the prompt ends inside <think>

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]  # "call" starts one, and holds its name
    text: str


class ReplyReader:
    """A state machine. Each state takes what it can from `_held`, and returns whether another should go on.

    opening           waits to see <think>                    -> before_reasoning, answer
    before_reasoning  drops space                             -> reasoning
    reasoning         gives reasoning up to </think>          -> after_reasoning
    after_reasoning   drops space                             -> answer
    answer            waits to see a call with no opener      -> before_call, content
    content           gives content up to an opener           -> before_call
    before_call       waits for a brace                       -> call, content
    call              waits for a known name, or for all      -> rest_of_call, after_call, ignore, content
    rest_of_call      gives arguments up to the last brace    -> after_call, ignore
    after_call        drops what stands between calls         -> before_call, content, ignore
    ignore            drops all
    """

    def __init__(
        self, thinking: Thinking, form: CallFormat | None, names: Collection[str], *, parallel: bool = True
    ) -> None:
        self._form = form
        self._names = names
        self._parallel = parallel
        self._state: Callable[[], bool] = {
            "never": self._answer,
            "maybe": self._opening,
            "begun": self._before_reasoning,
        }[thinking]
        self._held = ""
        self._lead = ""  # what led up to a call, and is content after all if none comes
        self._object = _Object()
        self._pieces: list[Piece] = []
        self._calls = 0
        self._in_arguments = False

    @property
    def called(self) -> bool:
        """Whether there are calls, all of them whole."""
        return self._calls > 0 and not self._in_arguments

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._before_reasoning, self._reasoning)

    def feed(self, text: str) -> list[Piece]:
        self._held += text
        while self._held and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        """What is still held, once no text will follow."""
        if self.is_reasoning:
            self._emit("reasoning", self._held.rstrip())
        elif self._state not in (self._after_call, self._rest_of_call, self._ignore):
            rest = self._lead + self._object.text + self._held
            self._emit("content", rest.rstrip() if self._calls else rest)
        return self._pieces

    def _opening(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            return self._go(self._before_reasoning, text.removeprefix(THINK))
        return not THINK.startswith(text) and self._go(self._answer)

    def _before_reasoning(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._go(self._reasoning)

    def _reasoning(self) -> bool:
        return self._until(END_THINK, "reasoning") is not None and self._go(self._after_reasoning)

    def _after_reasoning(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._go(self._answer)

    def _answer(self) -> bool:
        if self._form is FORCED:
            compact = re.sub(r"\s", "", self._held)
            if compact.startswith(FORCED.opener):
                self._lead = self._take(self._held.index(":") + 1)
                return self._go(self._before_call)
            return not FORCED.opener.startswith(compact) and self._go(self._content)
        if self._form and self._form.bare:
            first = self._held.lstrip()[:1]
            return bool(first) and self._go(self._before_call if first == "{" else self._content)
        return self._go(self._content)

    def _content(self) -> bool:
        if self._form is None or self._form is FORCED:
            self._emit("content", self._take(len(self._held)))
            return False
        lead = self._until(self._form.opener, "content")
        self._lead = lead or ""
        return lead is not None and self._go(self._before_call)

    def _before_call(self) -> bool:
        self._lead += self._take(len(self._held) - len(self._held.lstrip(" \t\r\n[")))
        if not self._held:
            return False
        return self._go(self._call) if self._held[0] == "{" else self._not_a_call()

    def _call(self) -> bool:
        """Arguments stream if the name came before them. Otherwise the call waits until it is whole."""
        while self._held:
            self._take(self._object.read(self._held))
            if self._object.depth == 0:
                return self._whole_call()
            head = self._object.at_first_member and _HEAD.fullmatch(self._object.text)
            if head and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._in_arguments = True
                return self._go(self._rest_of_call)
        return False

    def _rest_of_call(self) -> bool:
        text = self._take(self._object.read(self._held))
        if self._in_arguments:
            self._emit("arguments", text)
            self._in_arguments = self._object.depth > 1
        return self._object.depth > 0 or self._end_call()

    def _whole_call(self) -> bool:
        try:
            call = orjson.loads(self._object.text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return self._not_a_call()
        if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict | str)):
            return self._not_a_call()
        self._begin_call(name, text)
        return self._end_call()

    def _after_call(self) -> bool:
        text = self._held.lstrip()
        closer = self._form.closer if self._form else ""
        if not text or (closer != text and closer.startswith(text)):
            return False
        if text[0] in ",;":
            return self._go(self._before_call, text[1:])
        if text[0] == "]":
            return self._go(self._ignore if self._form is FORCED else self._after_call, text[1:])
        return self._go(self._content, text.removeprefix(closer))

    def _ignore(self) -> bool:
        self._held = ""
        return False

    def _begin_call(self, name: str, arguments: str) -> None:
        self._calls += 1
        self._lead = ""
        self._emit("call", name)
        self._emit("arguments", arguments)

    def _end_call(self) -> bool:
        self._object = _Object()
        return self._go(self._after_call if self._parallel else self._ignore)

    def _not_a_call(self) -> bool:
        self._emit("content", self._lead + self._object.text)
        self._lead, self._object = "", _Object()
        return self._go(self._content)

    def _until(self, marker: str, kind: Literal["reasoning", "content"]) -> str | None:
        """Release the text before `marker`. If that has come, take and return it with the space before it."""
        found = self._held.find(marker)
        end = found if found >= 0 else start_of_partial_match(self._held, marker)
        text = self._take(len(self._held[:end].rstrip()))
        self._emit(kind, text)
        return self._take(found - len(text) + len(marker)) if found >= 0 else None

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _go(self, state: Callable[[], bool], held: str | None = None) -> bool:
        self._state = state
        if held is not None:
            self._held = held
        return True

    def _emit(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


class _Object:
    """Follows the braces of one JSON object."""

    def __init__(self) -> None:
        self.text = ""
        self.depth = 0
        self.at_first_member = False  # the brace just read opened the first object inside this one
        self._opened = 0
        self._in_string = self._escaped = False

    def read(self, text: str) -> int:
        """Read up to and including the next brace that is not in a string. Returns how much that was."""
        count, self.at_first_member = len(text), False
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                self._opened += character == "{"
                count, self.at_first_member = index + 1, character == "{" and self._opened == 2
                break
        self.text += text[:count]
        return count
