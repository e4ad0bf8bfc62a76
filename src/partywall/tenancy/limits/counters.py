"""What each tenant has spent in the last minute and has running, and how one process counts that.

The minute slides, so no 60 seconds ever admit more than the limit; a token bucket would admit twice as
much. Spending is summed by the second, and each second's sum lapses a minute after its last addition.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

MINUTE = 60.0


class Standing(NamedTuple):
    """A tenant's minute, after a reservation was granted or refused."""

    second: int  # the sum that holds the reservation
    requests: int
    tokens: int
    reset: float  # seconds until the whole minute is free
    wait: float  # seconds until a refused reservation would fit; 0 if it was granted


class Counters(Protocol):
    """Giving back never waits or fails, so it is safe in a cancelled task. Calls take effect in order."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def reserve(self, tenant: str, tokens: int, rpm: int | None, tpm: int | None) -> Standing:
        """Count one request and its tokens if both fit, and otherwise neither."""

    def refund(self, tenant: str, second: int, requests: int, tokens: int) -> None: ...

    async def enter(self, tenant: str, seat: str, limit: int) -> bool:
        """Take a seat if fewer than `limit` are taken."""

    def leave(self, tenant: str, seat: str) -> None: ...


@dataclass(slots=True)
class _Sum:
    second: int
    lapses: float = 0.0
    requests: int = 0
    tokens: int = 0


class _Minute:
    def __init__(self) -> None:
        self.sums: deque[_Sum] = deque()
        self.requests = 0
        self.tokens = 0

    def add(self, spent: _Sum, requests: int, tokens: int) -> None:
        spent.requests += requests
        spent.tokens += tokens
        self.requests += requests
        self.tokens += tokens


class LocalCounters:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._minutes: dict[str, _Minute] = {}
        self._seats: dict[str, set[str]] = {}

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def reserve(self, tenant: str, tokens: int, rpm: int | None, tpm: int | None) -> Standing:
        now = self._clock()
        minute = self._minutes.get(tenant) or self._minutes.setdefault(tenant, _Minute())
        sums = minute.sums
        while sums and sums[0].lapses <= now:
            lapsed = sums.popleft()
            minute.add(lapsed, -lapsed.requests, -lapsed.tokens)

        excess_requests = minute.requests + 1 - rpm if rpm else 0
        excess_tokens = minute.tokens + tokens - tpm if tpm else 0
        if excess_requests > 0 or excess_tokens > 0:
            wait = MINUTE
            for spent in sums:
                excess_requests -= spent.requests
                excess_tokens -= spent.tokens
                if excess_requests <= 0 and excess_tokens <= 0:
                    wait = spent.lapses - now
                    break
            return Standing(0, minute.requests, minute.tokens, sums[-1].lapses - now if sums else 0, wait)

        if not sums or sums[-1].second < int(now):
            sums.append(_Sum(int(now)))
        sums[-1].lapses = now + MINUTE
        minute.add(sums[-1], 1, tokens)
        return Standing(sums[-1].second, minute.requests, minute.tokens, MINUTE, 0)

    def refund(self, tenant: str, second: int, requests: int, tokens: int) -> None:
        minute = self._minutes[tenant]
        for spent in reversed(minute.sums):
            if spent.second == second:
                minute.add(spent, -requests, -tokens)
                return

    async def enter(self, tenant: str, seat: str, limit: int) -> bool:
        seats = self._seats.setdefault(tenant, set())
        if len(seats) < limit:
            seats.add(seat)
        return seat in seats

    def leave(self, tenant: str, seat: str) -> None:
        self._seats[tenant].discard(seat)
