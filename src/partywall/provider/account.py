"""The one account that all tenants use: its seats, its retries, and the pauses that it asks for."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from math import ceil, inf
from typing import TypeVar

from partywall.core.admission import Backlog
from partywall.core.backend import Load
from partywall.core.errors import Unavailable, UpstreamTimeout
from partywall.core.queueing import FairQueue, seats_for
from partywall.core.relay import Bill
from partywall.core.scope import PROBE_TENANT, Scope
from partywall.link import Answered, Failure, Final, Link, Unreachable
from partywall.provider.failures import AccountFault, explain, not_verified, retry_after

MAX_ATTEMPTS = 3
FIRST_BACKOFF = 0.25
MAX_WAIT = 10.0  # for a longer Retry-After the request is refused, and its client waits instead
ALERT_INTERVAL = 600.0
SEAT_SHARE = 0.75  # the most that one tenant holds, since a reply may keep its seat for minutes

ResultT = TypeVar("ResultT")

log = logging.getLogger(__name__)


class Account:
    """A pause holds only the tenant that was told to wait, or one tenant's huge requests could stop all."""

    def __init__(
        self, link: Link, *, window: int, concurrency: int, max_queue: int, alert: Callable[[str, str], None]
    ) -> None:
        self.link = link
        self._window = window
        self._concurrency = concurrency
        self._alert = alert
        self._backlog = Backlog(max_queue)
        self._queue: FairQueue[str] = FairQueue(self._leave)
        self._running = 0
        self._seats: Counter[str] = Counter()  # by tenant
        self._is_shut = False
        self._paused_until: dict[str, float] = {}  # by tenant
        self._alerted_at = -inf

    @property
    def load(self) -> Load:
        return Load(running=self._running, waiting=self._queue.waiting)

    def forget(self, tenant: str) -> None:
        self._paused_until.pop(tenant, None)

    async def shut(self) -> None:
        """Ends what is running, and lets out nothing more: not what waits, and no retry."""
        self._is_shut = True
        await self.link.cut()

    async def send(
        self,
        scope: Scope,
        tokens: int,
        exchange: Callable[[], Awaitable[ResultT]],
        bill: Bill,
        has_begun: Callable[[], bool] = lambda: False,
    ) -> ResultT:
        """Runs `exchange` in a seat, and again if it fails in a way that may pass before it `has_begun`."""
        tenant, attempts = scope.tenant, 0
        # A probe must not hit its own first try.
        most_attempts = 1 if tenant is PROBE_TENANT else MAX_ATTEMPTS
        take = partial(self._take, tenant.name)
        with self._backlog.hold(tenant.name, 1):
            while True:
                await self._sit_out_pause(tenant.name)
                seat = await self._queue.acquire(tenant.name, take, tokens=tokens, weight=tenant.weight)
                try:
                    if self._is_shut:
                        raise not_verified()
                    if self._pause_of(tenant.name):  # it began while this request waited for its seat
                        continue
                    bill.attempts += 1
                    return await exchange()
                except Failure as failure:
                    if isinstance(failure, Answered | Unreachable) and not has_begun():
                        bill.attempts -= 1
                    attempts += 1
                    self._note(failure, tenant.name, may_retry=attempts < most_attempts and not has_begun())
                finally:
                    self._queue.release(seat)
                if not self._pause_of(tenant.name):
                    await asyncio.sleep(FIRST_BACKOFF * 2 ** (attempts - 1) * random.uniform(0.5, 1))

    def _note(self, failure: Failure, tenant: str, *, may_retry: bool) -> None:
        """Raises, unless the request is to be tried again."""
        error, pause = explain(failure, self._window), retry_after(failure)
        log.warning("%s", error)
        if pause:
            self._paused_until[tenant] = time.monotonic() + max(pause, self._pause_of(tenant))
        if isinstance(error, AccountFault) and time.monotonic() - self._alerted_at > ALERT_INTERVAL:
            self._alerted_at = time.monotonic()
            self._alert("provider_account", str(error))
        is_final = isinstance(failure, Final) or isinstance(error, AccountFault | UpstreamTimeout)
        if is_final or not may_retry or (pause or 0) > MAX_WAIT:
            raise error from None

    async def _sit_out_pause(self, tenant: str) -> None:
        pause = self._pause_of(tenant)
        if pause > MAX_WAIT:
            message = "The provider has asked the gateway to wait. Try again."
            raise Unavailable(message, retry_after=pause, code="provider_rate_limited")
        if pause:
            await asyncio.sleep(pause)

    def _pause_of(self, tenant: str) -> float:
        return max(0.0, self._paused_until.get(tenant, 0.0) - time.monotonic())

    def _take(self, tenant: str) -> str | None:
        # A probe is timed, so it never waits for tenants.
        seats = seats_for(self._seats[tenant], self._concurrency)
        is_full = self._running >= seats and tenant != PROBE_TENANT.name
        if is_full or self._seats[tenant] >= ceil(SEAT_SHARE * self._concurrency):
            return None
        self._running += 1
        self._seats[tenant] += 1
        return tenant

    def _leave(self, tenant: str) -> None:
        self._running -= 1
        self._seats[tenant] -= 1
        if not self._seats[tenant]:
            del self._seats[tenant]
