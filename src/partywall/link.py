"""HTTP to one replica or provider. Whatever goes wrong on the way becomes a `Failure`."""

import asyncio
import errno
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import aiohttp
import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from partywall.core.errors import SetupError, UpstreamFault

# Parsing takes some 20 times a reply's size in memory, so each is limited to what its request can need.
MAX_REPLY_BYTES = 128 * 2**20  # one JSON reply, or one event of a stream, whatever the request
ENVELOPE_BYTES = 2**19  # counts and names, or an error that quotes a schema
TOKEN_BYTES = 1024  # a token's id, and its text when escaped
VECTOR_BYTES = 2**19  # 16,384 numbers
DESCRIPTION_BYTES = 4 * 2**20  # a server's settings, or its list of models
CONNECT_TIMEOUT = 5.0
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH)

Body = Mapping[str, Any] | orjson.Fragment


class Failure(UpstreamFault):
    """A server didn't do as asked. `reason` goes to tenants too, so it holds no address and no body."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The upstream {reason}.")
        self.reason = reason


class Unreachable(Failure):
    pass


class Silent(Unreachable):
    """The host itself doesn't answer, so it will never close the connections that are open to it."""


class Unready(Failure):
    """The engine is loading, overloaded or broken."""


class Final(Failure):
    """Not to be tried again: the reply has begun, or another try would end alike or take too long."""


class TimedOut(Final):
    pass


class Answered(Failure):
    """With another status than 200."""

    def __init__(self, path: str, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(f"answered {path} with HTTP {status}")
        self.status = status
        self.body = body
        self.headers = headers


class Declined(Answered, Unready):
    """A 429 or a 5xx."""


class Rejected(Answered, Final):
    pass


class EngineReply(BaseModel):
    """The members of a reply that are read. No other can reach a tenant."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


ReplyT = TypeVar("ReplyT", bound=BaseModel)


def parse(shape: type[ReplyT], data: bytes) -> ReplyT:
    try:
        return shape.model_validate_json(data)
    except ValidationError:
        raise Failure("sent a reply that is malformed or not finite") from None


def read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    # The name isn't quoted: it may be a key that was put there by mistake.
    if not key or not (key.isascii() and key.isprintable()):
        raise SetupError("api_key_env must name an environment variable that holds the key")
    return key


def bearer(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


class Link:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        read_timeout: float,
        *,
        keep_alive: float,
        resends: bool = True,
    ) -> None:
        """An idle connection is kept for `keep_alive` seconds. If it `resends`, a stale one is replaced.

        `read_timeout` is the longest wait for a result. Bytes that only keep a connection open are none.
        """
        self._resends = resends and keep_alive > 0
        self._url = url
        self._keep_alive = keep_alive
        self._headers = {"Content-Type": "application/json", **headers}
        self._read_timeout = read_timeout
        self._session: aiohttp.ClientSession | None = None
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()

    async def fetch(
        self, path: str, body: Body | None = None, *, max_bytes: int = DESCRIPTION_BYTES
    ) -> bytes:
        """The reply to a POST, or with no body to a GET."""
        max_bytes = min(max_bytes, MAX_REPLY_BYTES)
        try:
            async with asyncio.timeout(self._read_timeout), await self._send(path, body) as response:
                whole = await _read(response, max_bytes + 1)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(error) from None
        _check_size(whole, max_bytes)
        return whole

    async def stream(
        self,
        path: str,
        body: Body,
        take: Callable[[list[bytes]], bool],
        *,
        progress: Callable[[], int],
        max_event_bytes: int,
    ) -> None:
        """Give `take` the events as they come. If it returns False, hang up, which cancels the work.

        `progress` counts the results taken so far. Only a rise in it puts off the timeout.
        """
        max_event_bytes = min(max_event_bytes, MAX_REPLY_BYTES)
        loop, pending, results = asyncio.get_running_loop(), bytearray(), progress()
        try:
            async with (
                asyncio.timeout(self._read_timeout) as timeout,
                await self._send(path, body) as response,
            ):
                while data := await response.content.readany():
                    pending += data
                    *lines, pending = pending.split(b"\n") if b"\n" in data else [pending]
                    for line in (*lines, pending):
                        _check_size(line, max_event_bytes)
                    if lines and not take(_events(lines)):
                        return
                    if progress() > results:
                        results = progress()
                        timeout.reschedule(loop.time() + self._read_timeout)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(error) from None

    async def cut(self) -> None:
        """Break every connection, so that whatever waits on one fails now. The link can be used again."""
        session, self._session = self._session, None
        for response in list(self._responses):
            response.close()  # closing the session alone would leave its reader waiting
        if session:
            await session.close()

    async def _send(self, path: str, body: Body | None) -> aiohttp.ClientResponse:
        session = self._session = self._session or self._open()
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        send = partial(session.request, method, self._url + path, data=data, allow_redirects=False)
        try:
            response = await send()
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            if session.closed or not self._resends:
                raise
            response = await send()  # the engine may have closed an idle connection just as we took it
        self._responses.add(response)
        if response.status == 200:
            return response
        async with response:
            failure = Declined if response.status >= 500 or response.status == 429 else Rejected
            raise failure(path, response.status, await _read(response, ENVELOPE_BYTES), response.headers)

    def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=self._keep_alive)
            if self._keep_alive
            else aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would pass from one tenant to the next
            headers=self._headers,
            skip_auto_headers=["Accept-Encoding"],  # a proxy that compresses would hold events back
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
        )


async def _read(response: aiohttp.ClientResponse, size: int) -> bytes:
    """The first `size` bytes, or all if there are fewer."""
    whole = bytearray()
    while len(whole) < size and (data := await response.content.readany()):
        whole += data
    del whole[size:]
    return bytes(whole)


def _events(lines: list[bytearray]) -> list[bytes]:
    events = (bytes(line[5:]).strip() for line in lines if line.startswith(b"data:"))
    return [event for event in events if event not in (b"", b"[DONE]")]


def _check_size(reply: bytes | bytearray, max_bytes: int) -> None:
    if len(reply) > max_bytes:
        raise Final(f"sent more than the {max_bytes:,} bytes at once that this request can need")


def _failure(error: Exception) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError):
        return Unreachable("failed the TLS handshake or the check of its certificate")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Silent("can't be reached")
    if isinstance(error, aiohttp.ClientConnectorError):
        return (Silent if error.errno in _NO_ROUTE else Unreachable)("can't be reached")
    if isinstance(error, TimeoutError):
        return TimedOut("made no progress for longer than read_timeout")
    return Unready("broke the connection")
