"""A format's delimiters, each as one character that a model's text can't hold.

So one pattern serves whether a delimiter is a token of its own or several, and text that only spells a token
is never taken for it.
"""

import re
from collections.abc import Container, Iterable
from functools import cache

from partywall.text.output import start_of_partial_match

# Lone surrogates, which decoding UTF-8 never gives.
_FIRST = 0xD800
ANY_MARK = "\ud800-\udfff"  # for a character class

_SPELLINGS: dict[int, str] = {}
_ANY = re.compile(f"[{ANY_MARK}]")


@cache
def mark(spelling: str) -> str:
    """The character that stands for a delimiter in patterns."""
    code = _FIRST + len(_SPELLINGS)
    _SPELLINGS[code] = spelling
    return chr(code)


def marks(*spellings: str) -> tuple[str, ...]:
    return tuple(map(mark, spellings))


END = mark("")  # any of the model's end tokens


def spell(text: str) -> str:
    return text.translate(_SPELLINGS)


def has_mark(text: str) -> bool:
    return _ANY.search(text) is not None


class Marker:
    """Puts marks for delimiters: for the token, if the model has one, and otherwise for the spelling."""

    def __init__(self, wanted: Iterable[str], tokens: Container[str]) -> None:
        self.by_spelling = {spell(each): each for each in wanted}
        self._spelled = [spelling for spelling in self.by_spelling if spelling not in tokens]
        self._initials = frozenset(spelling[0] for spelling in self._spelled)
        self._held = ""

    def feed(self, text: str) -> str:
        """Holds back what may be the start of a delimiter."""
        text = self._held + text
        if self._initials.isdisjoint(text):  # as nearly all text is
            return text
        for spelling in self._spelled:
            text = text.replace(spelling, self.by_spelling[spelling])
        end = min((start_of_partial_match(text, each) for each in self._spelled), default=len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
