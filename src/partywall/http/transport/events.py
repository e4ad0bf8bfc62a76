"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from partywall.core.errors import PartywallError
from partywall.http.transport.errors import error_body, presentable

PADDING_BYTES = 64
PING_SECONDS = 10.0

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True, slots=True)
class ServerEvent:
    data: Any = field(repr=False)
    name: str | None = None
    # The strings and lists in `data` that come from the model, and whose sizes are to be hidden.
    generated: Sequence[str | list[Any]] = field(default=(), repr=False)


DONE = ServerEvent(orjson.Fragment(b"[DONE]"))


def typed_event(kind: str, generated: Sequence[str | list[Any]] = (), /, **members: Any) -> ServerEvent:
    """An event that has its type both as its name and in its data."""
    return ServerEvent({"type": kind, **members}, kind, generated)


def _error_events(error: PartywallError) -> list[ServerEvent]:
    return [ServerEvent(error_body(error))]


class EventStream(Response):
    """Sends each list of events as it comes. If they fail, the last are those that `on_failure` gives.

    Encryption doesn't hide an event's size, and so the length of its token, from which much of a reply can be
    guessed. With `padded`, what an event holds of the reply is filled up with white space.
    """

    def __init__(
        self,
        events: AsyncGenerator[list[ServerEvent], None],
        *,
        padded: bool,
        on_failure: Callable[[PartywallError], list[ServerEvent]] = _error_events,
        ping: ServerEvent | None = None,
    ) -> None:
        self._events = events
        self._padded = padded
        self._on_failure = on_failure
        self._ping = ping
        self._writing = asyncio.Lock()  # a long event goes out in pieces, and no ping may come between them
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["exchange"].last_events = self._failure
        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            pinging = asyncio.create_task(self._keep_pinging(send, self._ping)) if self._ping else None
            last = b""
            try:
                async for events in self._events:
                    if events:
                        await self._write(send, events)
            except Exception as error:
                failure = scope["exchange"].failure = presentable(error)
                last = self._failure(failure)
            finally:
                if pinging:
                    pinging.cancel()
            await send({"type": "http.response.body", "body": last})

    async def _keep_pinging(self, send: Send, ping: ServerEvent) -> None:
        while True:
            await asyncio.sleep(self._last_write + PING_SECONDS - time.monotonic())
            if time.monotonic() - self._last_write >= PING_SECONDS:
                await self._write(send, [ping])

    async def _write(self, send: Send, events: Iterable[ServerEvent]) -> None:
        async with self._writing:
            await send({"type": "http.response.body", "body": self._frames(events), "more_body": True})
            self._last_write = time.monotonic()

    def _failure(self, error: PartywallError) -> bytes:
        return self._frames(self._on_failure(error))

    def _frames(self, events: Iterable[ServerEvent]) -> bytes:
        return b"".join(_frame(event, self._padded) for event in events)


def _frame(event: ServerEvent, padded: bool) -> bytes:
    data = orjson.dumps(event.data)
    if padded and event.generated:
        size = sum(len(orjson.dumps(value)) - len('""') for value in event.generated)
        data = data[:-1] + b" " * (-size % PADDING_BYTES) + b"}"
    name = b"event: %b\n" % event.name.encode() if event.name else b""
    return b"%bdata: %b\n\n" % (name, data)
