"""Turns generated tokens into text, as they come. Streamed or not, a reply is made here."""

import codecs
from collections import deque
from collections.abc import Sequence
from itertools import compress

from partywall.core.jobs import ControlToken
from partywall.text.vocabulary import Vocabulary


class OutputText:
    """Releases text only once it is whole characters, and can't be the start of a stop string.

    A control token is no part of the text, but a stop string finds its spelling, from the start.
    """

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str] = (), *, new_text: bool = False) -> None:
        self._vocabulary = vocabulary
        self._stop = stop
        self._drop_space = new_text and vocabulary.opens_with_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._shown: list[bool] = []  # for each character that is held
        self._begins: list[bool] = []  # and whether a match may begin at it
        self._shown_count = 0  # of all characters so far
        self._released_count = 0  # shown or not
        self._controls: deque[tuple[int, ControlToken]] = deque()  # each with its start, shown or not
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Add a token, and return the text that it releases. Check `stopped` afterwards."""
        data, spelling = self._vocabulary.visible(token_id), self._vocabulary.controls.get(token_id)
        if spelling is None:
            return self.push_bytes(data, may_stop=may_stop)
        self._drop_space &= not data
        new = self._decoder.decode(data) if data else spelling
        before = len(new) - len(spelling)  # what is left of a character that the token interrupts
        start = self._released_count + len(self._held) + before
        self._controls.append((start, ControlToken(self._shown_count + before, spelling, bool(data))))
        return self._add(new, shown=bool(data), may_stop=may_stop)

    def take_controls(self) -> tuple[ControlToken, ...]:
        """Those that belong to the text released since the last call."""
        taken = []
        while (
            self._controls
            and self._controls[0][0] + len(self._controls[0][1].spelling) <= self._released_count
        ):
            taken.append(self._controls.popleft()[1])
        return tuple(taken)

    def push_bytes(self, data: bytes, *, may_stop: bool = True) -> str:
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._add(self._decoder.decode(data), shown=True, may_stop=may_stop)

    def finish(self) -> str:
        """The text still held, once no token will follow."""
        return "" if self.stopped else self._release(len(self._held)) + self._decoder.decode(b"", final=True)

    def _add(self, new: str, *, shown: bool, may_stop: bool) -> str:
        self._shown_count += len(new) * shown
        if not self._stop:
            self._released_count += len(new)
            return new if shown else ""
        seen = len(self._held)
        text = self._held = self._held + new
        self._shown += [shown] * len(new)
        self._begins += [shown or place == 0 for place in range(len(new))]

        if may_stop:
            # A match must end in the new text: any before it fell under `min_tokens`.
            starts = {stop: self._find(stop, max(0, seen - len(stop) + 1)) for stop in self._stop}
            if found := [(start, len(stop), stop) for stop, start in starts.items() if start >= 0]:
                start, _, self.stop_string = min(found)
                return self._release(start)
        return self._release(
            self._whole_tokens(min(start_of_partial_match(text, stop) for stop in self._stop))
        )

    def _whole_tokens(self, count: int) -> int:
        """Up to `count` characters, but never half of a control token."""
        for start, control in reversed(self._controls):
            if (place := start - self._released_count) < count:
                return place if count < place + len(control.spelling) else count
        return count

    def _find(self, stop: str, earliest: int) -> int:
        start = self._held.find(stop, earliest)
        while start >= 0 and not self._begins[start]:
            start = self._held.find(stop, start + 1)
        return start

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._shown))
        self._held = self._held[count:]
        self._released_count += count
        del self._shown[:count], self._begins[:count]
        return text


def start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
