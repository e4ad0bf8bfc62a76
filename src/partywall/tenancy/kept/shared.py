"""The same shelf in Valkey or Redis, for several processes. Each script is atomic."""

import logging
from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.exceptions import ValkeyError

from partywall.core.errors import Unavailable
from partywall.tenancy.kept.shelf import RECORD_BYTES, size_of
from partywall.tenancy.tenants import Tenant

log = logging.getLogger(__name__)

TIMEOUT = 2
MAX_CONNECTIONS = 32

# Each record is a key of its own, which expires by itself. A sorted set has their order, and a hash their
# sizes and the total. Every script begins by trimming to a size and a TTL, as LocalShelf does.
_TRIM = """
local order, sizes, prefix = KEYS[1] .. 'order', KEYS[1] .. 'sizes', KEYS[1]
local size, ttl = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function drop(name)
  local bytes = redis.call('HGET', sizes, name)
  if bytes then
    redis.call('HDEL', sizes, name)
    redis.call('HINCRBY', sizes, 'total', -bytes)
  end
  redis.call('ZREM', order, name)
  return redis.call('UNLINK', prefix .. name)
end

while true do
  local oldest = redis.call('ZRANGE', order, 0, 0, 'WITHSCORES')
  if not oldest[1] then redis.call('DEL', sizes) break end
  if tonumber(redis.call('HGET', sizes, 'total') or 0) <= size and now - oldest[2] < ttl then break end
  drop(oldest[1])
end
"""

_PUT = f"""{_TRIM}
for at = 3, #ARGV, 2 do
  local name, bytes = ARGV[at], #ARGV[at + 1] + {RECORD_BYTES}
  redis.call('SET', prefix .. name, ARGV[at + 1], 'PX', ARGV[2])
  redis.call('ZADD', order, string.format('%.3f', now + at / 1000), name)
  redis.call('HSET', sizes, name, bytes)
  redis.call('HINCRBY', sizes, 'total', bytes)
end
for _, key in ipairs({{order, sizes}}) do
  if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, ARGV[2]) end
end
"""

_GET = f"{_TRIM} return redis.call('GET', prefix .. ARGV[3])"

_REMOVE = f"""{_TRIM}
local removed = 0
for at = 3, #ARGV do removed = removed + drop(ARGV[at]) end
return removed
"""


class SharedShelf:
    def __init__(self, url: str, allowance: int) -> None:
        self._allowance = allowance
        self._pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            socket_timeout=TIMEOUT,
        )
        self._client: Any = Valkey(connection_pool=self._pool)
        self._failing = False

    async def put(self, tenant: Tenant, records: Mapping[str, bytes]) -> bool:
        needed = sum(map(size_of, records.values()))
        if needed > self._allowance:
            return False
        arguments = [each for name, data in records.items() for each in (name.encode(), data)]
        await self._run(_PUT, tenant, *arguments, room=needed)
        return True

    async def get(self, tenant: Tenant, name: str) -> bytes | None:
        record: bytes | None = await self._run(_GET, tenant, name)
        return record

    async def remove(self, tenant: Tenant, names: Sequence[str]) -> bool:
        return bool(await self._run(_REMOVE, tenant, *names))

    async def expire(self, tenant: Tenant) -> None:
        await self._run(_TRIM, tenant)

    async def clear(self, tenant: str) -> None:
        await self._evaluate(_TRIM, tenant, -1, 0)

    async def close(self) -> None:
        await self._pool.disconnect()

    async def _run(self, script: str, tenant: Tenant, *arguments: str | bytes, room: int = 0) -> Any:
        ttl = ceil(tenant.settings.response_ttl * 1000)
        return await self._evaluate(script, tenant.name, self._allowance - room, ttl, *arguments)

    async def _evaluate(self, script: str, tenant: str, *arguments: str | bytes | int) -> Any:
        try:
            result = await self._client.execute_command(
                "EVAL", script, 1, f"partywall:kept:{tenant}:", *arguments
            )
        except (ValkeyError, OSError) as error:
            if not self._failing:
                log.error("Valkey is failing, so no response is kept or read: %s", type(error).__name__)
            self._failing = True
            message = "The server can't reach its kept responses. Try again shortly."
            raise Unavailable(message, code="responses_unavailable") from None
        self._failing = False
        return result
