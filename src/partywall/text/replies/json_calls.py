"""Calls whose arguments are JSON. Those stream as the model writes them."""

from dataclasses import dataclass
from typing import Any

from partywall.text.replies.brackets import JSON_OBJECT
from partywall.text.replies.format import Calls
from partywall.text.replies.marks import mark, spell
from partywall.text.replies.scanner import NAME, NEVER, SPACE, Reading, Scanner
from partywall.text.replies.values import Unreadable, from_json
from partywall.text.replies.writer import ReplyWriter

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_UP_TO_ARGUMENTS = SPACE.join(
    [
        rf'(?:{SPACE}"type"{SPACE}:{SPACE}"function"{SPACE},)?',
        *('"name"', ":", f'"{NAME}"', ",", f'"(?:{"|".join(_ARGUMENT_KEYS)})"', ":", r"(?=\{)"),
    ]
)
_AT_OBJECT = rf"{SPACE}(?=\{{)"


class JsonArguments:
    """An object of arguments, after the tool's name."""

    def read(self, scanner: Scanner, writer: ReplyWriter, name: str) -> Reading[bool]:
        if not (yield from scanner.accept(rf"{SPACE}\{{")):
            return False
        writer.begin_call(name)
        writer.arguments("{")
        if is_whole := (yield from JSON_OBJECT.read(scanner, writer.arguments)):
            writer.end_call()
        return is_whole


@dataclass(frozen=True, slots=True)
class JsonCall:
    """An object with the name and the arguments. A grammar can hold a model to it, from `trigger` on."""

    trigger: str = ""
    arguments: str = "arguments"  # the key that the model learned
    listed: bool = False  # one trigger, then an array of calls
    bare: bool = False  # as the answer opens, a call needs no trigger

    def between(self, opener: str, closer: str = "") -> Calls:
        """Models write a list or a series of calls whatever their format says, so any is read."""
        return Calls(
            self,
            first=rf"{mark(opener)}{SPACE}\[?{_AT_OBJECT}",
            bare=_AT_OBJECT if self.bare else NEVER,
            following=f"{SPACE}[,;]{_AT_OBJECT}",
            last=rf"{SPACE}\]?{SPACE}" + (f"{mark(closer)}?" if closer else ""),
        )

    def read(self, scanner: Scanner, writer: ReplyWriter, name: str) -> Reading[bool]:
        yield from scanner.accept(r"\{")
        head = yield from scanner.accept(_UP_TO_ARGUMENTS)
        if head and head["name"] in writer.tools:
            is_whole = yield from JsonArguments().read(scanner, writer, head["name"])
            if is_whole:
                yield from JSON_OBJECT.read(scanner, len)  # members after the arguments, such as an id
            return is_whole
        text = ["{", head[0] if head else ""]
        return (yield from JSON_OBJECT.read(scanner, text.append)) and _write_whole("".join(text), writer)


def _write_whole(text: str, writer: ReplyWriter) -> bool:
    try:
        call = from_json(spell(text))
    except Unreadable:
        return False
    name = call.get("name")
    without_any: Any = {} if call.keys() <= {"name", "type", "id"} else None  # or it is a record with a name
    arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), without_any)
    if is_call := isinstance(name, str) and name in writer.tools and isinstance(arguments, dict | str):
        writer.call(name, arguments)
    return is_call
