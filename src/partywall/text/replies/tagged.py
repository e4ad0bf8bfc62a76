"""Calls whose arguments each stand between tags. A call comes whole, since its types are settled last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partywall.text.replies.argument_types import literal, typed
from partywall.text.replies.marks import ANY_MARK, END, spell
from partywall.text.replies.scanner import SPACE, Reading, Scanner
from partywall.text.replies.writer import ReplyWriter

KEY = rf'(?P<key>[^<>"\n{ANY_MARK}]{{1,256}})'


@dataclass(frozen=True, slots=True)
class Tagged:
    before_value: str  # captures `key`; and `string` or `other`, if the format states a value's type
    after_value: str
    closer: str
    unescape_key: Callable[[str], str] = str

    def read(self, scanner: Scanner, writer: ReplyWriter, name: str) -> Reading[bool]:
        arguments: dict[str, Any] = {}
        while head := (yield from scanner.accept(SPACE + self.before_value)):
            key, stated = self.unescape_key(head["key"]), head.groupdict()
            value: list[str] = []
            if not (yield from scanner.until(self.after_value, value.append)) or key in arguments:
                return False
            text = spell("".join(value))
            if stated.get("string"):
                arguments[key] = text
            else:
                arguments[key] = (
                    literal(text) if stated.get("other") else typed(text, key, writer.tools[name])
                )
        if is_whole := bool((yield from scanner.accept(f"{SPACE}(?:{self.closer}|{END})"))):
            writer.call(name, arguments)
        return is_whole
