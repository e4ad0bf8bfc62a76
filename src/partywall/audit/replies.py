"""Reads a reply of any protocol, streamed or not: its results, its text and its token counts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from partywall.audit.sharing import Reading

Json = dict[str, Any]

# A stream of Responses or Messages wraps in an event what a whole reply has at its top.
ENVELOPES = ((), ("response",), ("message",))
CACHED_TOKENS = (
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "input_tokens_details", "cached_tokens"),
    ("usage", "cache_read_input_tokens"),
    ("usage", "prompt_cache_hit_tokens"),  # DeepSeek
    ("timings", "cache_n"),  # llama.cpp
)
STREAMED_TEXT = (("choices", 0, "delta", "content"), ("choices", 0, "text"), ("delta", "text"), ("delta",))


@dataclass(frozen=True)
class HttpReply:
    status: int
    seconds: float
    headers: Mapping[str, str]
    text: str = field(repr=False)

    @cached_property
    def objects(self) -> list[Json]:
        """The JSON body, or each event of a stream."""
        events = [line[5:] for line in self.text.split("\n") if line.startswith("data:")]
        objects = []
        for source in events or [self.text]:
            try:
                value = json.loads(source)
            except (ValueError, RecursionError):
                continue
            objects.append(value if isinstance(value, dict) else {"data": value})
        return objects

    def find(self, *path: str | int) -> Any:
        """The last value at this path in any object, or None."""
        values = (dig(item, *envelope, *path) for item in self.objects[::-1] for envelope in ENVELOPES)
        return next((value for value in values if value is not None), None)

    def count(self, *path: str) -> int | None:
        value = self.find(*path)
        return value if isinstance(value, int) and value >= 0 else None

    @property
    def prompt_tokens(self) -> int | None:
        """The whole prompt, cached or not."""
        if (total := self.count("usage", "prompt_tokens")) is not None:
            return total
        # Messages leaves what it read from the cache, and what it wrote there, out of `input_tokens`.
        parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return sum(self.count("usage", part) or 0 for part in parts) or None

    @property
    def reading(self) -> Reading:
        counts = (self.count(*path) for path in CACHED_TOKENS)
        return Reading(self.seconds, next((count for count in counts if count is not None), None))

    @property
    def streamed_text(self) -> str:
        pieces = (dig(event, *path) for event in self.objects for path in STREAMED_TEXT)
        return "".join(piece for piece in pieces if isinstance(piece, str))


def dig(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def results(reply: HttpReply) -> list[Any]:
    """The choices, output items, content blocks, vectors or scores, in input order."""
    found = (reply.find(member) for member in ("choices", "data", "results", "output", "content"))
    items = next((each for each in found if each and isinstance(each, list)), [])
    return sorted(items, key=lambda item: index if isinstance(index := dig(item, "index"), int) else 0)


def succeeded(reply: HttpReply) -> bool:
    # Responses and Messages may have no item to show for a reply that was cut inside a call or a thought.
    answered = bool(results(reply)) or [] in (reply.find("output"), reply.find("content"))
    failed = reply.find("error") or any(item.get("type") == "error" for item in reply.objects)
    return reply.status == 200 and answered and not failed


def describe_failure(reply: HttpReply) -> str:
    return "HTTP 200 with no result" if reply.status == 200 else f"HTTP {reply.status}"


def numbers(reply: HttpReply) -> list[float]:
    """Every vector element or score in the reply."""

    def flatten(value: Any) -> Iterator[float]:
        if isinstance(value, list):
            for element in value:
                yield from flatten(element)
        elif isinstance(value, int | float):
            yield value

    members = ("embedding", "data", "probs", "score", "relevance_score")
    return list(flatten([dig(item, member) for item in results(reply) for member in members]))


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    """The largest difference, as a fraction of the largest value."""
    if len(first) != len(second):
        return 1.0
    scale = max(map(abs, [*first, *second]), default=0)
    return max(abs(x - y) for x, y in zip(first, second, strict=True)) / scale if scale else 0.0
