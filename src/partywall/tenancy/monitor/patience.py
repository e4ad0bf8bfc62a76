"""Whether a client waited for a reply, or only for its start."""

import time
from dataclasses import dataclass

# A hang-up takes time to arrive, and the tokens that go out meanwhile are no sign that anyone waited.
HANG_UP_SECONDS = 0.25


@dataclass(slots=True)
class Patience:
    """One request's."""

    tiny_output: int
    long_since: float | None = None  # when a choice first had more tokens than that

    def note(self, output_tokens: int) -> None:
        if self.long_since is None and output_tokens > self.tiny_output:
            self.long_since = time.monotonic()

    def was_short(self, *, hung_up: bool) -> bool:
        return self.long_since is None or (hung_up and time.monotonic() - self.long_since < HANG_UP_SECONDS)
