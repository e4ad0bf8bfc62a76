"""Server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from partywall.api.errors import error_body, presentable


class EventStream(Response):
    """Ends with [DONE] only if all went well. A failure is an error event in its place."""

    def __init__(self, events: AsyncGenerator[dict[str, Any], None]) -> None:
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]
        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            last = b"[DONE]"
            try:
                async for event in self._events:
                    await send(
                        {"type": "http.response.body", "body": _frame(orjson.dumps(event)), "more_body": True}
                    )
            except Exception as error:
                last = orjson.dumps(error_body(presentable(error)))
            await send({"type": "http.response.body", "body": _frame(last)})


def _frame(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
