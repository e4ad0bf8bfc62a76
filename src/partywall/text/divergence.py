"""Where two texts part, and the likely reason."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from unicodedata import normalize

Kind = Literal["white_space", "accents", "date", "other_text"]

SHOWN = 60  # characters on each side of the place

_BLANK = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]+")  # with those that take no width
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = re.compile(
    "|".join(
        [
            r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}",
            r"\b\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}\b",
            r"\d{4}年\d{1,2}月",
            r"\d{1,2}:\d{2}(?::\d{2}(?:\.\d+)?)?",
            rf"\b{_DAY}\.? (?:of )?{_MONTH}(?![a-z])(?:,? \d{{4}})?",
            rf"\b{_MONTH} (?:\d{{4}}|{_DAY}(?:,? \d{{4}})?)\b",
            r"\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
            r"\b1\d{9}(?:\d{3})?\b",  # Unix time
        ]
    ),
    re.IGNORECASE,
)
_SAME_AGAIN = 16  # characters that must match after it, for white space or an accent to be the cause


@dataclass(frozen=True, slots=True)
class Divergence:
    place: int  # in characters
    before: str  # what both have just before it
    declared: str  # how each goes on
    sent: str
    kind: Kind


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def diverge(declared: str, sent: str) -> Divergence | None:
    """None if `sent` begins with all of `declared`."""
    if sent.startswith(declared):
        return None
    place = common_length(declared, sent)
    start, end = max(0, place - SHOWN), place + SHOWN
    kind: Kind = "other_text"
    if _only_blanks_differ(declared[place:], sent[place:]):
        kind = "white_space"
    elif normalize("NFD", sent[place:]).startswith(normalize("NFD", declared[place : place + _SAME_AGAIN])):
        kind = "accents"
    elif _is_at_a_date(declared, sent, place):
        kind = "date"
    return Divergence(place, declared[start:place], declared[place:end], sent[place:end], kind)


def _only_blanks_differ(declared: str, sent: str) -> bool:
    if not (_BLANK.match(declared) or _BLANK.match(sent)):
        return False
    return _BLANK.sub("", sent).startswith(_BLANK.sub("", declared)[:_SAME_AGAIN])


def _is_at_a_date(declared: str, sent: str, place: int) -> bool:
    """They part within a date, or a new one soon follows, as when a line with today's is put in."""
    ours, theirs = (_DATE.finditer(text, max(0, place - SHOWN), place + SHOWN) for text in (declared, sent))
    return any(date.start() <= place < date.end() for date in ours) or any(
        date.end() > place and date[0] not in declared for date in theirs
    )
