"""Matches patterns against text that is still coming. No result depends on where the text was divided."""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

from partywall.text.replies.marks import ANY_MARK

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step that yields whenever it needs more text."""

Match = regex.Match[str]

# Every repeat in a pattern has a bound, which is the most that is held back and searched again.
SPACE = r"\s{0,1024}+"  # possessive, or two in a row would take quadratic time
NAME = rf'(?P<name>[^\s<>"(){{}}\[\]{ANY_MARK}]{{1,256}})'
NEVER = "(?!)"


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.record: list[str] | None = None  # while it is a list, all that is read is added

    def accept(self, pattern: str) -> Reading[Match | None]:
        """Read the pattern if it comes next."""
        while not self.ended and _undecided(pattern).match(self.unread, partial=True):
            yield
        if found := compiled(pattern).match(self.unread):
            self._take(found.end())
        return found

    def until(self, pattern: str, write: Callable[[str], object]) -> Reading[Match | None]:
        """Write the text before the pattern as it comes, then read the pattern. None if it never comes."""
        while True:
            undecided = None if self.ended else _undecided(pattern).search(self.unread, partial=True)
            settled = undecided.start() if undecided else len(self.unread)
            found = compiled(pattern).search(self.unread)
            if found and found.start() < settled:
                write(self._take(found.start()))
                self._take(len(found[0]))
                return found
            write(self._take(settled))
            if self.ended:
                return None
            yield

    def _take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken


# Only formats make patterns, so these caches hold nothing of a tenant's.
@cache
def compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


@cache
def _undecided(pattern: str) -> regex.Pattern[str]:
    """Never matches whole, and so matches in part wherever more text could change what `pattern` finds."""
    return regex.compile(f"(?:{pattern}){NEVER}", regex.DOTALL)
