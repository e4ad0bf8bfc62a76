"""A light HTTP client that checks that the server did the work asked of it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import aiohttp
import orjson

from benchmarks.targets import BenchmarkError, Target

# The names under which every server must serve its models.
CHAT_MODEL, EMBED_MODEL, RERANK_MODEL = "chat", "embed", "rerank"
# Random prompts may begin alike, and llama.cpp reuses even one token.
CHANCE_HITS = 2
TIMEOUT_SECONDS = 1800

ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    tenant: int = 0
    reusable_tokens: int = 0  # how much of the prompt may honestly come from a cache


@dataclass(frozen=True)
class Reply:
    seconds: float
    cached_tokens: int
    choices: list[dict[str, Any]]


class Client:
    """Lives for one measurement, so that no connection or cache salt outlasts it."""

    def __init__(self, target: Target, salt: str | None = None) -> None:
        """Clients with the same `salt` can hit each other's pages."""
        self.target = target
        self._salt = salt or secrets.token_hex(16)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, path: str, body: dict[str, Any], tenant: int = 0) -> Any:
        headers = {"content-type": "application/json"}
        if key := self.target.key(tenant):
            headers["authorization"] = f"Bearer {key}"
        try:
            async with self._session.post(
                self.target.url + path, data=orjson.dumps(body), headers=headers
            ) as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchmarkError(f"{self.target.name} did not answer: {error}") from None
        if response.status != 200:
            text = reply[:300].decode(errors="replace")
            raise BenchmarkError(f"{self.target.name} answered {path} with {response.status}: {text}")
        try:
            return orjson.loads(reply)
        except orjson.JSONDecodeError:
            raise BenchmarkError(f"{self.target.name}'s answer to {path} is not JSON") from None

    def expect(self, what: str, done: int | None, asked: int) -> None:
        if done != asked:
            raise BenchmarkError(f"{self.target.name} reported {done} {what}, not the {asked} asked for")

    async def complete(self, request: Request) -> float:
        """Seconds until the whole reply."""
        return (await self.reply(request)).seconds

    async def reply(self, request: Request, **fields: Any) -> Reply:
        """It isn't streamed, which would cost this process CPU time."""
        body = {
            "model": CHAT_MODEL,
            "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            **fields,
        }
        if self.target.isolation != "shared":
            # With keys too: it hides what the tenant's own cache kept from earlier runs.
            body["cache_salt"] = f"{self._salt}{request.tenant:04x}"
        start = time.perf_counter()
        reply = await self.post("/v1/completions", body, request.tenant)
        seconds = time.perf_counter() - start

        usage = reply.get("usage") or {}
        self.expect("prompt tokens", usage.get("prompt_tokens"), len(request.prompt))
        self.expect("output tokens", usage.get("completion_tokens"), request.output_tokens)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached > request.reusable_tokens + CHANCE_HITS:
            raise BenchmarkError(
                f"{self.target.name} took {cached} tokens from its cache, where "
                f"{request.reusable_tokens} are allowed: it has seen this seed, or it ignores cache_salt"
            )
        return Reply(seconds, cached, reply.get("choices") or [])

    async def complete_all(self, requests: Sequence[Request], at_once: int) -> float:
        """Seconds until the last reply, with requests sent in order and `at_once` in flight."""
        return await in_turn(self.complete, requests, at_once)


async def in_turn(send: Callable[[ItemT], Awaitable[object]], items: Iterable[ItemT], at_once: int) -> float:
    """Seconds until `send` has finished with every item. They start in order, with `at_once` in flight."""
    waiting = iter(items)

    async def sender() -> None:
        for item in waiting:
            await send(item)

    start = time.perf_counter()
    async with asyncio.TaskGroup() as senders:
        for _ in range(at_once):
            senders.create_task(sender())
    return time.perf_counter() - start
