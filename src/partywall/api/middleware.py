"""What happens around every route: ids, the key, the body's limits, disconnects and errors.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a disconnect from the route.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress

import orjson
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partywall.api.errors import error_body, error_response, presentable
from partywall.api.exchange import Exchange
from partywall.api.shares import BODY_BYTE_BYTES, REQUEST_BYTES, SHARE_BYTES, Holding, Share
from partywall.core.errors import (
    BodyTooLarge,
    Forbidden,
    PartywallError,
    Refusal,
    TooSlow,
    Unauthenticated,
)
from partywall.tenancy.directory import Caller
from partywall.tenancy.service import Tenancy

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/livez", "/readyz"})
BODY_SECONDS = 30
LAST_WORD_SECONDS = 1

_WRITE_BYTES = 256 * 1024
_CLIENT_LEFT = 499  # nginx's status for it; only the log shows this


class Front:
    def __init__(self, app: ASGIApp, tenancy: Tenancy, max_body_bytes: int) -> None:
        self._app = app
        self._tenancy = tenancy
        self._max_body_bytes = max_body_bytes
        self._running: set[_Reply] = set()
        share_bytes = max(SHARE_BYTES, 4 * BODY_BYTE_BYTES * max_body_bytes)
        self._shares: defaultdict[str, Share] = defaultdict(lambda: Share(share_bytes))

    def end_all(self, error: PartywallError) -> None:
        for reply in self._running:
            reply.interrupt(error)

    def end_disallowed(self) -> Counter[str]:
        """End the requests of revoked keys and of stopped tenants. Returns how many, by tenant."""
        ended: Counter[str] = Counter()
        for reply in self._running:
            try:
                self._tenancy.directory.confirm(reply.exchange.caller)
            except Refusal as refusal:
                ended[reply.exchange.caller.tenant.name] += 1
                reply.interrupt(refusal)
        return ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"] = Exchange()
        headers = Headers(scope=scope)
        exchange.headers["x-request-id"] = exchange.id
        exchange.echo_label(headers.get("x-request-id"))
        reply, started, is_open = _Reply(exchange, send), time.monotonic(), scope["path"] in OPEN_PATHS
        caller = failure = None
        try:
            if is_open:
                if scope["path"] != "/livez":
                    self._tenancy.health.check()
                await self._app(scope, receive, reply)
            else:
                exchange.caller = caller = await self._authenticate(headers)
                self._tenancy.directory.confirm(caller)
                self._tenancy.health.check()
                exchange.memory = Holding(self._shares[caller.tenant.name])
                async with exchange.cleanup:
                    exchange.cleanup.callback(exchange.memory.release)
                    exchange.memory.add(REQUEST_BYTES)
                    await self._until_interrupted(scope, headers, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = presentable(error)
            await reply.fail(failure, scope, receive)
        if not is_open:
            self._account(reply, caller, failure, time.monotonic() - started)

    async def _authenticate(self, headers: Headers) -> Caller:
        directory, key = self._tenancy.directory, bearer(headers)
        # Two of these, as when a back end adds its own to a user's, name no tenant.
        acting_for = ",".join(headers.getlist("x-partywall-tenant")) or None
        try:
            return directory.authenticate(key, acting_for)
        except (Unauthenticated, Forbidden):
            await directory.catch_up()  # the key or the tenant may have been made a moment ago
            return directory.authenticate(key, acting_for)

    async def _until_interrupted(
        self, scope: Scope, headers: Headers, receive: Receive, reply: "_Reply"
    ) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            reply.interrupt(ClientDisconnect())

        def reserve(size: int) -> None:
            reply.exchange.memory.add(size * BODY_BYTE_BYTES)

        try:
            async with reply.deadline:
                self._running.add(reply)
                watcher = None
                try:
                    reply.exchange.body = await read_body(headers, receive, self._max_body_bytes, reserve)
                    watcher = asyncio.create_task(watch())
                    await self._app(scope, receive, reply)
                finally:
                    self._running.remove(reply)
                    if watcher:
                        watcher.cancel()
        except TimeoutError as error:
            raise reply.interruption or error from None

    def _account(
        self, reply: "_Reply", caller: Caller | None, failure: PartywallError | None, seconds: float
    ) -> None:
        record = reply.exchange.record
        if isinstance(failure, Refusal) and record is None:
            self._tenancy.traffic.refusals[caller.tenant.name if caller else "", failure.code] += 1
        if log.isEnabledFor(logging.INFO):
            # Nothing here is a client's own text: not even the path, which could hold a key.
            fields = {
                "request_id": reply.exchange.id,
                "status": reply.status or _CLIENT_LEFT,
                "ms": round(seconds * 1000, 1),
            }
            if caller:
                fields |= {"tenant": caller.tenant.name, "key_id": caller.key.id}
            if record:
                fields |= record._asdict()
                del fields["at_ms"]
            if failure:
                fields["code"] = failure.code
            log.info("request", extra={"fields": fields})


class _Reply:
    """An ASGI `send` that adds the exchange's headers, and the means to end its request from outside."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self.exchange = exchange
        self.deadline = asyncio.timeout(None)
        self.interruption: Exception | None = None
        self.status: int | None = None
        self._send = send
        self._streaming = self._finished = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = dict(message["headers"]).get(b"content-type", b"")
            added = [(name.encode(), value.encode()) for name, value in self.exchange.headers.items()]
            message["headers"] = [*message["headers"], *added]
            await self._send(message)
            self.status, self._streaming = message["status"], kind.startswith(b"text/event-stream")
        else:
            if len(body := message.get("body", b"")) > _WRITE_BYTES:
                # At the reader's pace, so that the request stays open, and counted, while it holds the reply.
                *starts, last = range(0, len(body), _WRITE_BYTES)
                for start in starts:
                    await self._send(
                        {**message, "body": body[start : start + _WRITE_BYTES], "more_body": True}
                    )
                message = {**message, "body": body[last:]}
            await self._send(message)
            self._finished = not message.get("more_body")

    def interrupt(self, cause: Exception) -> None:
        if not self._finished and self.interruption is None:
            self.interruption = cause
            self.deadline.reschedule(0)

    async def fail(self, failure: PartywallError, scope: Scope, receive: Receive) -> None:
        if self.status is None:
            await error_response(failure)(scope, receive, self)
        elif self._streaming and not self._finished:
            with suppress(TimeoutError):  # a reader who has stalled just loses the connection
                async with asyncio.timeout(LAST_WORD_SECONDS):
                    event = b"data: " + orjson.dumps(error_body(failure)) + b"\n\n"
                    await self({"type": "http.response.body", "body": event})


def bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthenticated("Send an API key, as `Authorization: Bearer KEY`.")
    return key.strip()


async def read_body(
    headers: Headers, receive: Receive, limit: int, reserve: Callable[[int], None] = lambda _: None
) -> bytes:
    """`reserve` is told of bytes as soon as they are declared or have come, and may refuse them."""
    too_large = f"The body is larger than {limit} bytes."
    if (reserved := int(headers.get("content-length", 0))) > limit:
        raise BodyTooLarge(too_large)
    reserve(reserved)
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
                if len(body) > reserved:
                    reserve(len(body) - reserved)
                    reserved = len(body)
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise TooSlow(f"The body took more than {BODY_SECONDS} seconds to arrive.") from None
