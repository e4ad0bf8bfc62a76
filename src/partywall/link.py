"""HTTP to one replica or provider. Whatever goes wrong on the way becomes a `Failure`."""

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

MAX_REPLY_BYTES = 128 * 2**20  # one JSON reply, or one event of a stream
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
        """An idle connection is kept for `keep_alive` seconds. If it `resends`, a stale one is replaced."""
        self._resends = resends and keep_alive > 0
        self._url = url
        self._keep_alive = keep_alive
        self._headers = {"Content-Type": "application/json", **headers}
        self._timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=read_timeout)
        self._session: aiohttp.ClientSession | None = None
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()

    async def fetch(self, path: str, body: Body | None = None) -> bytes:
        """The reply to a POST, or with no body to a GET."""
        try:
            async with await self._send(path, body) as response:
                return await _read(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(error) from None

    async def stream(self, path: str, body: Body, take: Callable[[list[bytes]], bool]) -> None:
        """Give `take` the events as they come. If it returns False, hang up, which cancels the work."""
        pending = bytearray()
        try:
            async with await self._send(path, body) as response:
                while data := await response.content.readany():
                    _extend(pending, data)
                    if b"\n" not in data:
                        continue
                    *lines, pending = pending.split(b"\n")
                    events = (bytes(line[5:]).strip() for line in lines if line.startswith(b"data:"))
                    if not take([event for event in events if event not in (b"", b"[DONE]")]):
                        return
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
            raise failure(path, response.status, await _read(response), response.headers)

    def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=self._keep_alive)
            if self._keep_alive
            else aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would pass from one tenant to the next
            headers=self._headers,
            skip_auto_headers=["Accept-Encoding"],  # a proxy that compresses would hold events back
            timeout=self._timeout,
        )


async def _read(response: aiohttp.ClientResponse) -> bytes:
    whole = bytearray()
    while data := await response.content.readany():
        _extend(whole, data)
    return bytes(whole)


def _extend(buffer: bytearray, data: bytes) -> None:
    buffer += data
    if len(buffer) > MAX_REPLY_BYTES:
        raise Final(f"sent a reply of more than {MAX_REPLY_BYTES // 2**20} MiB")


def _failure(error: Exception) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError):
        return Unreachable("failed the TLS handshake or the check of its certificate")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Silent("can't be reached")
    if isinstance(error, aiohttp.ClientConnectorError):
        return (Silent if error.errno in _NO_ROUTE else Unreachable)("can't be reached")
    if isinstance(error, TimeoutError):
        return TimedOut("sent nothing for longer than read_timeout")
    return Unready("broke the connection")
