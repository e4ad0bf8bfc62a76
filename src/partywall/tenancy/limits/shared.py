"""The same counters in Valkey or Redis, for several processes. Each script is atomic."""

import asyncio
import logging
from typing import Any

from valkey.asyncio import Valkey
from valkey.exceptions import ValkeyError

from partywall.core.errors import SetupError, Unavailable
from partywall.tenancy.limits.counters import Standing

log = logging.getLogger(__name__)

TIMEOUT = 2.0
SEAT_TTL = 15.0  # a process that dies gives up its seats after this long

_NOW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""

# A minute is a packed list of {second, lapses, requests, tokens}, oldest first, in milliseconds.
_SUMS = """
local sums = {}
for _, sum in ipairs(cmsgpack.unpack(redis.call('GET', KEYS[1]) or cmsgpack.pack({}))) do
  if sum[2] > now then table.insert(sums, sum) end
end
local last = sums[#sums]
"""

_RESERVE = f"""{_NOW}{_SUMS}
local cost, rpm, tpm = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local requests, tokens = 0, 0
for _, sum in ipairs(sums) do requests, tokens = requests + sum[3], tokens + sum[4] end
local excess_requests = rpm > 0 and requests + 1 - rpm or 0
local excess_tokens = tpm > 0 and tokens + cost - tpm or 0
if excess_requests > 0 or excess_tokens > 0 then
  local wait = 60000
  for _, sum in ipairs(sums) do
    excess_requests, excess_tokens = excess_requests - sum[3], excess_tokens - sum[4]
    if excess_requests <= 0 and excess_tokens <= 0 then wait = sum[2] - now break end
  end
  return {{0, requests, tokens, last and last[2] - now or 0, wait}}
end
if not last or last[1] < tonumber(time[1]) then
  last = {{tonumber(time[1]), 0, 0, 0}}
  table.insert(sums, last)
end
last[2], last[3], last[4] = now + 60000, last[3] + 1, last[4] + cost
redis.call('SET', KEYS[1], cmsgpack.pack(sums), 'PX', 60000)
return {{last[1], requests + 1, tokens + cost, 60000, 0}}
"""

_REFUND = f"""{_NOW}{_SUMS}
for _, sum in ipairs(sums) do
  if sum[1] == tonumber(ARGV[1]) then
    sum[3], sum[4] = math.max(0, sum[3] - ARGV[2]), math.max(0, sum[4] - ARGV[3])
    redis.call('SET', KEYS[1], cmsgpack.pack(sums), 'KEEPTTL')
  end
end
"""

# Seats are a sorted set, scored by expiry. A limit of 0 renews a seat, or restores it after a restart.
_ENTER = f"""{_NOW}
local seat, limit, ttl = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if limit > 0 and redis.call('ZCARD', KEYS[1]) >= limit then return 0 end
redis.call('ZADD', KEYS[1], now + ttl, seat)
redis.call('PEXPIRE', KEYS[1], ttl)
return 1
"""


class SharedCounters:
    """Commands go out in order on one connection, in batches, so a refund lands before the next request."""

    def __init__(self, url: str, seat_ttl: float = SEAT_TTL) -> None:
        try:
            self._client = Valkey.from_url(url, socket_connect_timeout=TIMEOUT, socket_timeout=TIMEOUT)
        except ValueError:
            raise SetupError("valkey_url must look like redis://:PASSWORD@HOST:PORT/0") from None
        self._seat_ttl = seat_ttl
        self._seats: dict[str, str] = {}  # to their tenants
        self._outbox: list[tuple[tuple[Any, ...], asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None
        self._renewer: asyncio.Task[None] | None = None
        self._down = False

    async def start(self) -> None:
        try:
            await self._client.execute_command("EVAL", _NOW, 0)
        except (ValkeyError, OSError) as error:
            raise SetupError(f"can't use the server at valkey_url: {error}") from None
        self._renewer = asyncio.create_task(self._renew_seats())

    async def close(self) -> None:
        if self._renewer:
            self._renewer.cancel()
        if self._sender:
            await self._sender
        await self._client.aclose()

    async def reserve(self, tenant: str, tokens: int, rpm: int | None, tpm: int | None) -> Standing:
        reply = self._send("EVAL", _RESERVE, 1, f"partywall:minute:{tenant}", tokens, rpm or 0, tpm or 0)

        def undo(_: object) -> None:
            if (result := reply.result()) and not result[-1]:
                self.refund(tenant, result[0], 1, tokens)

        try:
            second, requests, spent, reset, wait = _answered(await asyncio.shield(reply))
        except asyncio.CancelledError:
            reply.add_done_callback(undo)
            raise
        return Standing(second, requests, spent, reset / 1000, wait / 1000)

    def refund(self, tenant: str, second: int, requests: int, tokens: int) -> None:
        self._send("EVAL", _REFUND, 1, f"partywall:minute:{tenant}", second, requests, tokens)

    async def enter(self, tenant: str, seat: str, limit: int) -> bool:
        if entered := bool(_answered(await self._sit(tenant, seat, limit))):
            self._seats[seat] = tenant
        return entered

    def leave(self, tenant: str, seat: str) -> None:
        self._seats.pop(seat, None)
        self._send("ZREM", f"partywall:seats:{tenant}", seat)

    def _sit(self, tenant: str, seat: str, limit: int) -> asyncio.Future[Any]:
        return self._send(
            "EVAL", _ENTER, 1, f"partywall:seats:{tenant}", seat, limit, int(self._seat_ttl * 1000)
        )

    async def _renew_seats(self) -> None:
        while True:
            await asyncio.sleep(self._seat_ttl / 5)
            for seat, tenant in self._seats.items():
                self._sit(tenant, seat, 0)

    def _send(self, *command: Any) -> asyncio.Future[Any]:
        """The future's result is None if the command failed."""
        reply = asyncio.get_running_loop().create_future()
        self._outbox.append((command, reply))
        if self._sender is None:
            self._sender = asyncio.create_task(self._empty_outbox())
        return reply

    async def _empty_outbox(self) -> None:
        try:
            while self._outbox:
                batch, self._outbox = self._outbox, []
                results = await self._execute([command for command, _ in batch])
                for (_, reply), result in zip(batch, results, strict=True):
                    if not reply.cancelled():
                        reply.set_result(result)
        finally:
            self._sender = None

    async def _execute(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        try:
            results: list[Any] = await pipeline.execute()
        except (ValkeyError, OSError) as error:
            if not self._down:
                log.error(
                    "Valkey is failing, so tenants that have limits are refused: %s", type(error).__name__
                )
            self._down = True
            return [None] * len(commands)
        if self._down:
            log.warning("Valkey is back")
        self._down = False
        return results


def _answered(result: Any) -> Any:
    if result is None:
        raise Unavailable("The server can't check your limits. Try again shortly.", code="limits_unavailable")
    return result
