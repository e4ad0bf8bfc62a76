"""Finds where a bracketed value ends, without being misled by its strings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from partywall.text.replies.marks import ANY_MARK, has_mark
from partywall.text.replies.scanner import Reading, Scanner


@dataclass(frozen=True, slots=True)
class Brackets:
    opener: str
    closer: str
    strings: Mapping[str, str]  # for each quote, a pattern of that quote and of the escapes in its strings

    def read(self, scanner: Scanner, write: Callable[[str], object]) -> Reading[bool]:
        """Write up to and including the closer of a bracket that is open. False if none comes."""
        stops, depth = f"[{self.opener}{self.closer}{''.join(self.strings)}{ANY_MARK}]", 1
        while depth:
            found = yield from scanner.until(stops, write)
            if not found or (has_mark(found[0]) and found[0] not in self.strings):
                return False
            write(found[0])
            if found[0] in self.strings:
                yield from self._string(scanner, write, found[0])
            else:
                depth += 1 if found[0] == self.opener else -1
        return True

    def _string(self, scanner: Scanner, write: Callable[[str], object], quote: str) -> Reading[None]:
        while found := (yield from scanner.until(self.strings[quote], write)):
            write(found[0])
            if found[0] == quote:
                return


JSON_OBJECT = Brackets("{", "}", {'"': r'"|\\.'})
