"""Calls whose arguments are one literal in a notation other than JSON. A call comes whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from partywall.text.replies.brackets import Brackets
from partywall.text.replies.marks import spell
from partywall.text.replies.scanner import Reading, Scanner
from partywall.text.replies.values import Unreadable, from_python
from partywall.text.replies.writer import ReplyWriter

PYTHON_HEAD = r"(?P<name>[\w.-]{1,256})\("


@dataclass(frozen=True, slots=True)
class Literal:
    """What leads up to the call has opened the bracket."""

    brackets: Brackets
    parse: Callable[[str, Mapping[str, Any]], dict[str, Any]]  # takes what they hold, and the tool's schema

    def read(self, scanner: Scanner, writer: ReplyWriter, name: str) -> Reading[bool]:
        text: list[str] = []
        if not (yield from self.brackets.read(scanner, text.append)):
            return False
        try:
            writer.call(name, self.parse("".join(text[:-1]), writer.tools[name]))
        except Unreadable:
            return False
        return True


PYTHON_ARGUMENTS = Literal(
    Brackets("(", ")", {'"': r'"|\\.', "'": r"'|\\."}), lambda text, _: from_python(f"{{{spell(text)}}}")
)
