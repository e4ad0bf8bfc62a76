"""Keeps control tokens that users type as plain text, while a template's stay real.

Users' strings are marked before a template sees them. In what it renders, only unmarked control tokens
count. Each becomes a secret alias, which is all that the tokenizer will read as a control token.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

MARK = "\ufdd0"  # a noncharacter; the character after it is a user's


class Controls:
    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(spellings, key=len, reverse=True)
        secret = secrets.token_hex(12)
        self.aliases = {spelling: f"{MARK}{secret}{index}{MARK}" for index, spelling in enumerate(ordered)}
        any_control = "|".join(map(re.escape, ordered)) or "(?!)"
        # Every opening bracket is marked, so that pieces which a template joins can't form a token either.
        self._to_mark = re.compile(rf"(?=[<\[{MARK}])|(?={any_control})")
        self._marked_or_control = re.compile(rf"{MARK}(.)|{any_control}", re.DOTALL)

    def mark(self, value: Any) -> Any:
        """A copy of a JSON value with every string marked, keys included."""
        if isinstance(value, str):
            return self._to_mark.sub(MARK, value)
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        return value

    def resolve(self, rendered: str) -> str:
        """Drop the marks, and put aliases for the control tokens that had none."""
        return self._marked_or_control.sub(lambda match: match[1] or self.aliases[match[0]], rendered)
