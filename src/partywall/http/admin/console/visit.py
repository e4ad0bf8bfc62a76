"""One request to the console, and what can come of it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from partywall.core.errors import InvalidRequest
from partywall.http.admin.desk import Desk

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, slots=True)
class Visit:
    desk: Desk
    name: str  # from the path
    fields: Mapping[str, str] = field(repr=False)  # the query of a page, or the form of an action

    def text(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    def choice(self, name: str, among: Sequence[str]) -> str:
        """The first is the default."""
        if (chosen := self.text(name) or among[0]) not in among:
            raise InvalidRequest(f"{name} must be one of {', '.join(among)}", param=name)
        return chosen


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    values: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Notice:
    """What an action did. It is shown once, on the page that follows."""

    headline: str
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by their titles
    key: str | None = field(default=None, repr=False)
    path: str | None = None  # of the page to show it on, if not the action's own


def blocking(handle: Callable[[Visit], ResultT]) -> Callable[[Visit], Awaitable[ResultT]]:
    return lambda visit: asyncio.to_thread(handle, visit)
