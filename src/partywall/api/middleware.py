"""What happens around every route: ids, the key, the body's limits, disconnects and errors.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a disconnect from the route.
"""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partywall.api.errors import error_response, presentable
from partywall.api.exchange import Exchange
from partywall.core.errors import BodyTooLarge, TooSlow, Unauthenticated
from partywall.tenancy.directory import Directory

OPEN_PATHS = frozenset({"/health", "/livez", "/readyz"})
BODY_SECONDS = 30


class Front:
    def __init__(self, app: ASGIApp, directory: Directory, max_body_bytes: int) -> None:
        self._app = app
        self._directory = directory
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"] = Exchange()
        headers = Headers(scope=scope)
        exchange.headers["x-request-id"] = exchange.id
        exchange.echo_label(headers.get("x-request-id"))
        reply = _Reply(exchange, send)
        try:
            if scope["path"] not in OPEN_PATHS:
                exchange.caller = self._directory.authenticate(
                    bearer(headers), headers.get("x-partywall-tenant")
                )
                exchange.body = await read_body(headers, receive, self._max_body_bytes)
            async with exchange.cleanup:
                await self._until_disconnect(scope, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = presentable(error)
            if not reply.started:
                await error_response(failure)(scope, receive, reply)

    async def _until_disconnect(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not reply.finished:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, receive, reply)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise


class _Reply:
    """An ASGI `send` that adds the exchange's headers."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange = exchange
        self._send = send
        self.started = self.finished = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.started = True
            added = [(name.encode(), value.encode()) for name, value in self._exchange.headers.items()]
            message["headers"] = [*message["headers"], *added]
        elif not message.get("more_body"):
            self.finished = True
        await self._send(message)


def bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthenticated("Send an API key, as `Authorization: Bearer KEY`.")
    return key.strip()


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    too_large = f"The body is larger than {limit} bytes."
    if int(headers.get("content-length", 0)) > limit:
        raise BodyTooLarge(too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                if len(body) > limit:
                    raise BodyTooLarge(too_large)
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise TooSlow(f"The body took more than {BODY_SECONDS} seconds to arrive.") from None
