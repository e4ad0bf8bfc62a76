"""Keeps control tokens that users type as plain text, while a template's stay real.

Each control token that a template wrote becomes a secret alias, which is all that the tokenizer will read as
a control token.
"""

import re
import secrets
from collections.abc import Iterable

from partywall.text.traced import trace_of

_FENCE = "\ufdd0"  # a noncharacter, so that no alias is the start of another


class Controls:
    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(spellings, key=len, reverse=True)
        secret = secrets.token_hex(12)
        self.aliases = {
            spelling: f"{_FENCE}{secret}{index}{_FENCE}" for index, spelling in enumerate(ordered)
        }
        self._any_control = re.compile("|".join(map(re.escape, ordered)) or "(?!)")

    def resolve(self, rendered: str) -> str:
        """Put aliases for the control tokens of which the template wrote every character."""
        pieces, start = [], 0
        for control in self._any_control.finditer(trace_of(rendered)):
            pieces += [rendered[start : control.start()], self.aliases[control[0]]]
            start = control.end()
        return "".join([*pieces, rendered[start:]])

    def untraced(self, rendered: str) -> str | None:
        """The first control token that `resolve` would leave as text."""
        found = self._any_control.search(self.resolve(rendered))
        return found[0] if found else None
