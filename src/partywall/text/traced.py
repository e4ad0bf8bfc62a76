"""Strings that remember which of their characters a template wrote.

Only those characters can make a control token. An operation that isn't followed here gives a plain string,
all of which counts as a user's: so no way of printing a value can turn it into a token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, SupportsIndex

_USERS = "\0"


class Traced(str):
    """Compares, hashes and prints as the plain string would."""

    __slots__ = ("_trace",)
    _trace: str

    def __new__(cls, text: str, trace: str | None = None) -> Self:
        traced = super().__new__(cls, text)
        traced._trace = _USERS * len(text) if trace is None else trace
        return traced

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concat((self, other)) if type(other) in (str, Traced) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concat((other, self)) if type(other) is str else NotImplemented

    def __getitem__(self, key: SupportsIndex | slice) -> "Traced":
        return Traced(super().__getitem__(key), self._trace[key])

    def __mod__(self, values: Any) -> str:
        if isinstance(values, dict):
            return super().__mod__(values)
        given = values if isinstance(values, tuple) else (values,)
        return filled(self, lambda *each: str.__mod__(self, each), given)

    def join(self, parts: Iterable[str], /) -> str:
        listed = list(parts)
        return Traced(super().join(listed), self._trace.join(map(trace_of, listed)))

    def lstrip(self, characters: str | None = None, /) -> "Traced":
        return self[len(self) - len(super().lstrip(characters)) :]

    def rstrip(self, characters: str | None = None, /) -> "Traced":
        return self[: len(super().rstrip(characters))]

    def strip(self, characters: str | None = None, /) -> "Traced":
        return self.lstrip(characters).rstrip(characters)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return list(self._located(super().split(sep, maxsplit), sep))

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if not old:
            return super().replace(old, new, count)
        return Traced(new, trace_of(new)).join(self.split(old, count))

    def upper(self) -> str:
        return self._recased(super().upper())

    def lower(self) -> str:
        return self._recased(super().lower())

    def capitalize(self) -> str:
        return self._recased(super().capitalize())

    def _recased(self, text: str) -> str:
        """Templates make tokens such as <|USER_TOKEN|> from a role."""
        return own(text) if self._trace == self else text

    def _located(self, parts: list[str], separator: str | None) -> Iterator["Traced"]:
        start = 0
        for part in parts:
            start = self.index(part, start)
            yield self[start : start + len(part)]
            start += len(part) + len(separator or "")


def own(text: str) -> Traced:
    """Text of the template's or the server's, never of a request's."""
    return Traced(text, text)


def trace_of(text: str) -> str:
    """The text with a NUL for each character that may be a user's."""
    return text._trace if isinstance(text, Traced) else _USERS * len(text)


def filled(pattern: str, fill: Callable[..., str], values: Sequence[object]) -> str:
    """`fill` puts values into the pattern, as `%` and `format` do."""
    text = fill(*values)
    if trace_of(pattern) != pattern or not all(isinstance(value, str | int) for value in values):
        return text
    trace = fill(*(trace_of(value) if isinstance(value, str) else value for value in values))
    pairs = zip(trace, text, strict=True)
    is_aligned = len(trace) == len(text) and all(traced in (_USERS, real) for traced, real in pairs)
    return Traced(text, trace) if is_aligned else text


def concat(parts: Iterable[str]) -> str:
    return _NOTHING.join(parts)


_NOTHING = own("")
