"""What happens around every route: ids, the key, the body's limits, disconnects and errors.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a disconnect from the route.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from partywall.core.backend import Backend
from partywall.core.errors import ClientDisconnect, PartywallError, Refusal, Unavailable
from partywall.http.transport.body import inflate, is_compressed, read_body
from partywall.http.transport.credentials import Credentials
from partywall.http.transport.errors import error_response, presentable
from partywall.http.transport.exchange import Exchange
from partywall.http.transport.routing import Routes
from partywall.serving.context import RequestContext
from partywall.serving.quota import BODY_BYTE_BYTES, QUOTA_BYTES, REQUEST_BYTES, Quota, Reservation
from partywall.tenancy.service import Tenancy

if TYPE_CHECKING:
    from partywall.http.transport.tracing import Tracing

log = logging.getLogger(__name__)

LAST_WORD_SECONDS = 1

_POLL_SECONDS = 0.05
_WRITE_BYTES = 256 * 1024
_CLIENT_LEFT = 499  # nginx's status for it; only the log shows this


class Front:
    """The application on the tenants' port. It is upkeep's `OpenRequests` too."""

    def __init__(
        self, routes: Routes, tenancy: Tenancy, max_body_bytes: int, tracing: "Tracing | None"
    ) -> None:
        self.credentials = Credentials(tenancy)
        self._tracing = tracing
        self._routes = routes
        self._tenancy = tenancy
        self._max_body_bytes = max_body_bytes
        self._running: dict[_Sender, RequestContext] = {}
        quota_bytes = max(QUOTA_BYTES, 4 * BODY_BYTE_BYTES * max_body_bytes)
        self._quotas: defaultdict[str, Quota] = defaultdict(lambda: Quota(quota_bytes))

    def end_all(self, error: PartywallError) -> None:
        for sender in self._running:
            sender.interrupt(error)

    def end_disallowed(self) -> Counter[str]:
        ended: Counter[str] = Counter()
        for sender, context in self._running.items():
            try:
                self._tenancy.directory.confirm(context.caller)
            except Refusal as refusal:
                ended[context.caller.tenant.name] += 1
                sender.interrupt(refusal)
        return ended

    async def finish_on(self, backend: Backend, seconds: float) -> None:
        deadline, waiting = time.monotonic() + seconds, dict(self._running)
        while waiting and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            waiting = {
                sender: context
                for sender, context in waiting.items()
                if sender in self._running
                and (context.meter is None or context.meter.model.backend is backend)
            }
        for sender, context in waiting.items():
            if context.meter:
                sender.interrupt(
                    Unavailable("The model was changed or removed. Try again.", code="model_changed")
                )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        exchange = scope["exchange"] = Exchange(self._routes.error_format(path))
        exchange.echo_label(headers.get("x-request-id"))
        sender, started, probe = _Sender(exchange, send), time.monotonic(), self._routes.open_endpoint(path)
        try:
            if probe:
                if probe.path != "/livez":
                    self._tenancy.health.check()
                await self._routes(scope, receive, sender)
            else:
                caller = await self.credentials.caller(headers)
                scope["log_fields"] = {"request_id": exchange.id, "tenant": caller.tenant.name}
                memory = Reservation(self._quotas[caller.tenant.name])
                context = exchange.context = RequestContext(exchange.id, caller, memory)
                self._tenancy.directory.confirm(caller)
                self._tenancy.health.check()
                async with context.cleanup:
                    context.cleanup.callback(memory.release)
                    memory.add(REQUEST_BYTES)
                    await self._until_interrupted(context, scope, headers, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            exchange.failure = presentable(error)
            await sender.fail(exchange.failure, scope, receive)
        del scope["exchange"]  # or an idle connection would keep the body, and a model that has gone
        if not probe:
            status, seconds = sender.status or _CLIENT_LEFT, time.monotonic() - started
            self._account(exchange, status, seconds)
            if self._tracing:
                self._tracing.emit(exchange, headers.get("traceparent", ""), status=status, seconds=seconds)

    async def _until_interrupted(
        self, context: RequestContext, scope: Scope, headers: Headers, receive: Receive, sender: "_Sender"
    ) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sender.interrupt(ClientDisconnect())

        try:
            async with sender.deadline:
                self._running[sender] = context
                watcher = None
                try:
                    sender.exchange.body = await self._read(context, headers, receive)
                    watcher = asyncio.create_task(watch())
                    await self._routes(scope, receive, sender)
                finally:
                    del self._running[sender]
                    if watcher:
                        watcher.cancel()
        except TimeoutError as error:
            raise sender.interruption or error from None

    async def _read(self, context: RequestContext, headers: Headers, receive: Receive) -> bytes:
        def reserve(size: int) -> None:
            context.memory.add(size * BODY_BYTE_BYTES)

        body = sent = await read_body(headers, receive, self._max_body_bytes, reserve)
        if sent and is_compressed(headers):
            body = await context.offload(lambda: inflate(sent, self._max_body_bytes, reserve), long=True)
        context.input_bytes = len(body)
        return body

    def _account(self, exchange: Exchange, status: int, seconds: float) -> None:
        context, failure = exchange.context, exchange.failure
        caller, record = (context.caller, context.record) if context else (None, None)
        if isinstance(failure, Refusal) and record is None:
            self._tenancy.traffic.refusals[caller.tenant.name if caller else "", failure.code] += 1
        if log.isEnabledFor(logging.INFO):
            # Nothing here is a client's own text: not even the path, which could hold a key.
            fields = {"request_id": exchange.id, "status": status, "ms": round(seconds * 1000, 1)}
            if caller:
                fields |= {"tenant": caller.tenant.name, "key_id": caller.key_id}
            if record:
                fields |= record._asdict()
                del fields["at_ms"]
            if failure:
                fields["code"] = failure.code
            log.info("request", extra={"fields": fields})


class _Sender:
    """An ASGI `send` that adds the exchange's headers, and the means to end its request from outside."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self.exchange = exchange
        self.deadline = asyncio.timeout(None)
        self.interruption: Exception | None = None
        self.status: int | None = None
        self._send = send
        self._finished = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            added = [
                (name.encode(), value.encode()) for name, value in self.exchange.response_headers().items()
            ]
            message["headers"] = [*message["headers"], *added]
            await self._send(message)
            self.status = message["status"]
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
            await error_response(failure, self.exchange.errors)(scope, receive, self)
        elif self.exchange.last_events and not self._finished:
            with suppress(TimeoutError):  # a reader who has stalled just loses the connection
                async with asyncio.timeout(LAST_WORD_SECONDS):
                    await self({"type": "http.response.body", "body": self.exchange.last_events(failure)})
