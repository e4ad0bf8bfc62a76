"""Limits on a connection, which apply before any key is seen. Uvicorn has none of these."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from itertools import takewhile
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from partywall.core.errors import InvalidRequest
from partywall.http.transport.errors import error_body

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 32 * 1024
MAX_WAITING = 4096
HEAD_SECONDS = 10
STALL_SECONDS = 30
PROGRESS_BYTES = 64 * 1024  # a reader who takes less in STALL_SECONDS has stalled


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, waiting: dict["Connection", float], **settings: Any) -> None:
        """`waiting` holds the port's connections that have no request running, oldest first."""
        super().__init__(*arguments, **settings)
        self._waiting = waiting
        self._room = MAX_HEAD_BYTES  # for bytes that are no body: the request line, headers and trailers
        self._deaf = False
        self._unread: tuple[int, float] | None = None  # bytes of a reply, and since when
        self._patience = STALL_SECONDS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Or the kernel takes megabytes of a reply, and a slow reader's progress through them doesn't show.
        with suppress(OSError):  # the client may have left already
            wire = transport.get_extra_info("socket")
            wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PROGRESS_BYTES)
        self._wait()

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._deaf:
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            super().data_received(piece)
            if not self._room:
                self._refuse(431, f"The headers are larger than {MAX_HEAD_BYTES} bytes.", "headers_too_large")

    def on_message_begin(self) -> None:
        if self._is_answering:  # uvicorn would queue these without limit, and then miss a disconnect
            self._deaf, self.cycle.keep_alive = True, False
            raise ValueError("a pipelined request")  # which stops the parser
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._room = MAX_HEAD_BYTES
        self._waiting.pop(self, None)

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._wait()  # which also limits how long the rest of a refused body is read

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP.", "invalid_http")

    def resume_writing(self) -> None:
        self._note_progress()
        super().resume_writing()

    def drop_if_stalled(self, now: float) -> None:
        unread = self.transport.get_write_buffer_size()
        if self._unread and unread <= max(0, self._unread[0] - PROGRESS_BYTES):
            self._note_progress()
        if not unread:
            return
        if self._unread is None:
            self._unread = unread, now
            self.transport.set_write_buffer_limits(0)  # so that a stream's next events can't hide progress
        elif now - self._unread[1] > self._patience:
            self._log_stall()
            self.transport.abort()

    def dismiss(self) -> None:
        del self._waiting[self]
        self.transport.close()  # after the last reply, if its reader keeps up

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _wait(self) -> None:
        self._waiting[self] = time.monotonic()
        if len(self._waiting) > MAX_WAITING:  # the oldest goes, so that a newcomer always gets in
            next(iter(self._waiting)).dismiss()

    def _note_progress(self) -> None:
        if self._unread:  # a slow reader, whose own kernel shows progress in steps of twice PROGRESS_BYTES
            self._unread, self._patience = None, 2 * STALL_SECONDS

    def _log_stall(self) -> None:
        """The request's own line can't say so: it may have been written when the reply was handed over."""
        fields = self.cycle.scope.get("log_fields", {}) if self.cycle else {}
        log.warning("a reader stalled, and lost the rest of its reply", extra={"fields": fields})

    def _refuse(self, status: int, message: str, code: str) -> None:
        if self._deaf:
            return
        self._deaf = True
        if not (self._is_answering and self.cycle.response_started):
            body = orjson.dumps(error_body(InvalidRequest(message, code=code)))
            headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + headers % len(body) + body)
        self.transport.close()


def sweep(connections: set[Any], waiting: dict[Connection, float]) -> None:
    """Keeps the time limits for a whole port, which spares each request a timer."""
    now = time.monotonic()
    for connection in list(takewhile(lambda oldest: now - waiting[oldest] > HEAD_SECONDS, waiting)):
        connection.dismiss()
    for connection in list(connections):
        connection.drop_if_stalled(now)
