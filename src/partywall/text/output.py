"""Turns generated tokens into text, as they come. Streamed or not, a reply is made here."""

import codecs
from collections.abc import Sequence

from partywall.text.vocabulary import Vocabulary


class OutputText:
    """Releases text only once it is whole characters, and can't be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str] = (), *, new_text: bool = False) -> None:
        self._vocabulary = vocabulary
        self._stop = stop
        self._drop_space = new_text and vocabulary.opens_with_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Add a token, and return the text that it releases. Check `stopped` afterwards."""
        return self.push_bytes(self._vocabulary.visible(token_id), may_stop=may_stop)

    def push_bytes(self, data: bytes, *, may_stop: bool = True) -> str:
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        seen = len(self._held)
        text = self._held + self._decoder.decode(data)

        if may_stop:
            # A match must end in the new text: any before it fell under `min_tokens`.
            starts = [text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stop]
            if found := [start for start in starts if start >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(found)]

        safe = min((start_of_partial_match(text, stop) for stop in self._stop), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text still held, once no token will follow."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)


def start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
