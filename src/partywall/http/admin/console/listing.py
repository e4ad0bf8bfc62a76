"""A long list as a page shows it: searched, sorted and cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from partywall.core.errors import InvalidRequest
from partywall.http.admin.console.visit import Visit

PAGE_ROWS = 50
MAX_PAGES = 2000


@dataclass(frozen=True, slots=True)
class Listing:
    rows: Sequence[Any]
    page: int
    has_more: bool
    total: int | None  # None where they weren't all read
    query: Mapping[str, str]

    @property
    def first(self) -> int:
        return (self.page - 1) * PAGE_ROWS + 1

    def link(self, **changes: object) -> str:
        return "?" + urlencode({**self.query, **changes})


def page_number(visit: Visit) -> int:
    text = visit.text("page") or "1"
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= MAX_PAGES):
        raise InvalidRequest(f"page must be from 1 to {MAX_PAGES}", param="page")
    return int(text)


def rows_needed(visit: Visit) -> int:
    """From the first on, to fill the page and to know whether another follows."""
    return page_number(visit) * PAGE_ROWS + 1


def listing_of(visit: Visit, rows: Sequence[Any], *, is_all: bool = True) -> Listing:
    page = page_number(visit)
    end = page * PAGE_ROWS
    query = {name: visit.text(name) for name in ("search", "tenant", "sort", "order") if visit.text(name)}
    return Listing(rows[end - PAGE_ROWS : end], page, len(rows) > end, len(rows) if is_all else None, query)


def matches(visit: Visit, *texts: str | None) -> bool:
    wanted = visit.text("search").casefold()
    return any(wanted in text.casefold() for text in texts if text)
