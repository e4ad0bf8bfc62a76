"""Collects what a reply comes to: reasoning, content and calls."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any, Literal, NamedTuple

from partywall.text.replies.marks import spell
from partywall.text.replies.values import to_json

Tools = Mapping[str, Mapping[str, Any]]  # each one's parameters, by its name
Prose = Literal["reasoning", "content"]

_FORMATS_SPACE = re.compile(r"(?:\s*\n)?(?: (?=\S))?")  # blank lines and a lone space, but no indentation


class Piece(NamedTuple):
    kind: Literal[Prose, "call", "arguments"]  # "call" starts one, and holds its name
    text: str


class ReplyWriter:
    """Space beside a delimiter belongs to the format, so space is held until more text follows it."""

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.begun_calls = 0
        self.whole_calls = 0
        self._pieces: list[Piece] = []
        self._space = ""
        self._at_delimiter = False
        self._kinds_written: set[Prose] = set()

    def take(self) -> list[Piece]:
        """Neighbours of a kind are joined, or the number of events would show what a token holds."""
        pieces, self._pieces = self._pieces, []
        runs = groupby(pieces, lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def content(self, text: str) -> None:
        self._prose("content", spell(text))

    def reasoning(self, text: str) -> None:
        self._prose("reasoning", spell(text))

    def between_texts(self, spelling: str) -> None:
        """Shown only if text stands before it and follows it."""
        if self._kinds_written and not self._at_delimiter:
            self._space += spelling

    def delimiter(self) -> None:
        self._space, self._at_delimiter = "", True

    def begin_call(self, name: str) -> None:
        self.delimiter()
        self.begun_calls += 1
        self._pieces.append(Piece("call", name))

    def arguments(self, text: str) -> None:
        if spelled := spell(text):
            self._pieces.append(Piece("arguments", spelled))

    def end_call(self) -> None:
        self.whole_calls += 1

    def call(self, name: str, arguments: Mapping[str, Any] | str) -> None:
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        self.begin_call(name)
        # A model may have escaped half of a surrogate pair, which only an escape can hold.
        self.arguments(text.encode(errors="backslashreplace").decode())
        self.end_call()

    def finish(self) -> None:
        if self._space.isspace() and not (self.begun_calls or self._at_delimiter):
            self._pieces.append(Piece("content", self._space))

    def _prose(self, kind: Prose, text: str) -> None:
        if words := text.rstrip():
            shown = self._space + words
            if self._at_delimiter:
                shown = "\n" * (kind in self._kinds_written) + _FORMATS_SPACE.sub("", shown, count=1)
            self._pieces.append(Piece(kind, shown))
            self._space, self._at_delimiter = "", False
            self._kinds_written.add(kind)
        self._space += text[len(words) :]
