"""Holds each request to its tenant's limits."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from partywall.core.errors import RateLimited, SetupError, Unavailable
from partywall.core.waiting import wait_at_most
from partywall.tenancy.limits.counters import Counters, LocalCounters, Standing
from partywall.tenancy.tenants import Tenant, TenantSettings

# The head of a queue looks this often for a seat that another process freed, or a limit that was raised.
RECHECK_INTERVAL = 0.05


@dataclass(slots=True)
class _Queue:
    length: int = 0
    head: asyncio.Lock = field(default_factory=asyncio.Lock)  # granted in order of arrival
    seat_freed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class Permit:
    """What one request has taken from its tenant's limits. Settle it whether `acquire` returned or raised."""

    tenant: Tenant
    request_id: str
    tokens: int  # the most that the request can use
    standing: Standing | None = None
    seated: bool = False

    def headers(self) -> dict[str, str]:
        headers = {}
        if standing := self.standing:
            settings = self.tenant.settings
            for unit, limit, spent in (
                ("requests", settings.rpm, standing.requests),
                ("tokens", settings.tpm, standing.tokens),
            ):
                if limit:
                    headers[f"x-ratelimit-limit-{unit}"] = str(limit)
                    headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, limit - spent))
                    headers[f"x-ratelimit-reset-{unit}"] = _duration(standing.reset)
        return headers


class Limiter:
    def __init__(self, counters: Counters, queue_limit: int) -> None:
        self.counters = counters
        self._queue_limit = queue_limit
        self._queues: dict[str, _Queue] = {}

    @classmethod
    def of(cls, valkey_url: str | None, queue_limit: int) -> Self:
        if valkey_url is None:
            return cls(LocalCounters(), queue_limit)
        try:
            from partywall.tenancy.limits.shared import SharedCounters
        except ImportError:
            raise SetupError("valkey_url needs a client: pip install 'partywall[valkey]'") from None
        return cls(SharedCounters(valkey_url), queue_limit)

    def queued(self) -> dict[str, int]:
        return {tenant: queue.length for tenant, queue in self._queues.items()}

    async def acquire(self, permit: Permit, tenants: Mapping[str, Tenant]) -> None:
        """Reserve the request and its tokens, then wait for a seat. `tenants` is reread meanwhile."""
        settings = permit.tenant.settings
        if settings.rpm or settings.tpm:
            permit.standing = await self.counters.reserve(
                permit.tenant.name, permit.tokens, settings.rpm, settings.tpm
            )
            if permit.standing.wait:
                raise _over_limit(settings, permit.standing, permit.tokens)
        if settings.concurrency:
            await self._take_seat(permit, tenants)

    def settle(self, permit: Permit, used_tokens: int | None) -> None:
        """Give back what was not used. None means that the request was refused, which costs nothing."""
        name, standing = permit.tenant.name, permit.standing
        if standing and not standing.wait and used_tokens != permit.tokens:
            requests, tokens = int(used_tokens is None), permit.tokens - (used_tokens or 0)
            self.counters.refund(name, standing.second, requests, tokens)
            permit.standing = standing._replace(
                requests=standing.requests - requests, tokens=standing.tokens - tokens
            )
        if permit.seated:
            self.counters.leave(name, permit.request_id)
            if queue := self._queues.get(name):
                queue.seat_freed.set()

    async def _take_seat(self, permit: Permit, tenants: Mapping[str, Tenant]) -> None:
        name = permit.tenant.name

        async def enter() -> bool:
            limit = tenants.get(name, permit.tenant).settings.concurrency
            if limit is None:
                return True
            permit.seated = True  # if this is cancelled, the seat may be ours all the same
            permit.seated = await self.counters.enter(name, permit.request_id, limit)
            return permit.seated

        if name not in self._queues and await enter():
            return
        if (self._queues[name].length if name in self._queues else 0) >= self._queue_limit:
            message = "Too many of your requests are waiting under your concurrency limit. Try again shortly."
            raise Unavailable(message, code="queue_full")
        queue = self._queues.setdefault(name, _Queue())
        queue.length += 1
        try:
            async with queue.head:
                while not await enter():
                    await wait_at_most(queue.seat_freed, RECHECK_INTERVAL)
                    queue.seat_freed.clear()
        finally:
            queue.length -= 1
            if not queue.length:
                del self._queues[name]


def _over_limit(settings: TenantSettings, standing: Standing, tokens: int) -> RateLimited:
    if settings.tpm and tokens > settings.tpm:
        return RateLimited(
            f"This request may use {tokens} tokens, counting max_tokens, and your limit is {settings.tpm} "
            "tokens a minute. Shorten the input or lower max_tokens.",
            retry_after=None,
        )
    by_requests = settings.rpm and standing.requests >= settings.rpm
    limit = f"{settings.rpm} requests" if by_requests else f"{settings.tpm} tokens"
    message = f"Your limit of {limit} a minute is reached. Try again in {_duration(standing.wait)}."
    return RateLimited(message, retry_after=standing.wait)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
