"""The worst that a tenant can do to the others within its limits."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from typing import Any

import aiohttp

from benchmarks.client import CHAT_MODEL
from benchmarks.fairness import FLOOD_REQUESTS, PROMPT_TOKENS, in_background
from benchmarks.generation import random_tokens
from benchmarks.targets import BenchmarkError, Target

LEAD_SECONDS = 2.0  # for a load to take hold before the quiet tenant sends
RETRY_SECONDS = 0.5
READ_BYTES = 2**16
END_OF_STREAM = b"data: [DONE]\n\n"

# SmolLM2's tokenizer makes 64 dashes one token. So this is little work, and 128 echoes of it are more
# than the system's buffers hold.
LONG_ECHO = "-" * 64 * 641
# Every letter fits each branch, so a mask walks the vocabulary through all of them. No value ends in time.
COSTLY_SCHEMA = {
    "anyOf": [
        {"type": "string", "pattern": f"^[a-zA-Z {branch}]{{{2000 + branch}}}$"} for branch in range(100)
    ]
}

Body = dict[str, Any]


@dataclass(frozen=True)
class Load:
    body: Callable[[Random, int], Body]  # for a window of so many tokens
    in_flight: int
    bytes_a_second: int | None = None  # at which each stream is read


def _short_prompts(random: Random, window: int) -> Body:
    return {"prompt": random_tokens(random, PROMPT_TOKENS), "max_tokens": 1}


def _long_prompts(random: Random, window: int) -> Body:
    return {"prompt": random_tokens(random, window - 1), "max_tokens": 1}


def _choices(random: Random, window: int) -> Body:
    return {"prompt": random_tokens(random, 32), "n": 128, "max_tokens": 64, "ignore_eos": True}


def _whole_window(random: Random, window: int) -> Body:
    return {"prompt": random_tokens(random, 1), "max_tokens": window - 1, "ignore_eos": True}


def _echoes(random: Random, window: int) -> Body:
    return {"prompt": LONG_ECHO, "n": 128, "max_tokens": 1, "echo": True}


def _schema(random: Random, window: int) -> Body:
    form = {"type": "json_schema", "json_schema": {"name": "costly", "schema": COSTLY_SCHEMA}}
    return {"prompt": random_tokens(random, 8), "n": 8, "max_tokens": 64, "response_format": form}


LOADS = {
    "short-prompts": Load(_short_prompts, FLOOD_REQUESTS),
    "long-prompts": Load(_long_prompts, FLOOD_REQUESTS),
    "choices": Load(_choices, 2),
    "whole-window": Load(_whole_window, 1),
    "slow-readers": Load(_echoes, 8, bytes_a_second=64_000),
    "schema": Load(_schema, 2),
}


class Neighbours:
    """Each keeps a load's requests in flight, and sends another whenever one ends or is refused."""

    def __init__(self, target: Target, load: Load, tenants: Sequence[int], window: int) -> None:
        self.refusals = 0
        self._target = target
        self._load = load
        self._tenants = tenants
        self._window = window
        self._open: Counter[int] = Counter()  # requests sent, less those refused

    @asynccontextmanager
    async def busy(self, random: Random) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_small_socket)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            tenants = [*self._tenants] * self._load.in_flight
            async with in_background(self._send_for_ever(session, random, tenant) for tenant in tenants):
                await asyncio.sleep(LEAD_SECONDS)
                yield
        if not all(self._open[tenant] for tenant in self._tenants):
            raise BenchmarkError("every request of a neighbour was refused, so it made no load")

    async def _send_for_ever(self, session: aiohttp.ClientSession, random: Random, tenant: int) -> None:
        url = f"{self._target.url}/v1/completions"
        headers = {"authorization": f"Bearer {self._target.key(tenant)}"}
        while True:
            body = {"model": CHAT_MODEL, "stream": True, **self._load.body(random, self._window)}
            self._open[tenant] += 1
            try:
                async with session.post(url, json=body, headers=headers) as response:
                    if response.status not in (429, 503):
                        await self._read(response)
                        continue
            except aiohttp.ClientError as error:
                raise BenchmarkError(f"a neighbour lost its connection: {error}") from None
            self._open[tenant] -= 1
            self.refusals += 1
            await asyncio.sleep(RETRY_SECONDS)

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        tail = b""
        while data := await response.content.read(READ_BYTES):
            tail = (tail + data)[-300:]
            if self._load.bytes_a_second:
                await asyncio.sleep(len(data) / self._load.bytes_a_second)
        if not tail.endswith(END_OF_STREAM):
            text = tail.decode(errors="replace").strip()
            raise BenchmarkError(f"a neighbour's request failed, with status {response.status}: {text}")


def _small_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Left alone, the system would take megabytes off the server's hands for a slow reader."""
    family, kind, protocol, *_ = address
    small = socket.socket(family, kind, protocol)
    small.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, READ_BYTES)
    return small
