"""Reads a request's body, within its limits."""

import asyncio
import zlib
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import Receive

from partywall.core.errors import BodyTooLarge, ClientDisconnect, InvalidRequest, TooSlow, UnsupportedEncoding

BODY_SECONDS = 30

_COMPRESSED = ("gzip", "x-gzip", "deflate")
_PLAIN = ("", "identity", "none", "utf-8", "utf8")  # some clients give their character set here
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATE_BYTES = 2**20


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


def is_compressed(headers: Headers) -> bool:
    encoding = headers.get("content-encoding", "").strip().lower()
    if encoding not in (*_COMPRESSED, *_PLAIN):
        raise UnsupportedEncoding("The body's Content-Encoding must be gzip or deflate, or be left out.")
    return encoding in _COMPRESSED


def inflate(data: bytes, limit: int, reserve: Callable[[int], None] = lambda _: None) -> bytes:
    """A step at a time, so that no more than `limit` is ever made of it."""
    inflater, body = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
    try:
        while not inflater.eof and (step := inflater.decompress(data, _INFLATE_BYTES)):
            data = inflater.unconsumed_tail
            body += step
            if len(body) > limit:
                raise BodyTooLarge(f"The body is larger than {limit} bytes once it is inflated.")
            reserve(len(step))
        is_whole = inflater.eof and not inflater.unused_data
    except zlib.error:
        is_whole = False
    if not is_whole:
        raise InvalidRequest(
            "The body is not one whole stream in its Content-Encoding.", code="invalid_encoding"
        )
    return bytes(body)
