"""What one tenant's open requests may take of this process: memory, threads, and calls to the shelf."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from partywall.core.errors import ClientDisconnect, InvalidRequest, RateLimited
from partywall.headroom import HEADROOM

ResultT = TypeVar("ResultT")

QUOTA_BYTES = 512 * 2**20
QUOTA_THREADS = 2
QUOTA_SHELF_CALLS = 2
WORKER_THREADS = 8

# Roughly the memory that each of these takes while its request is open, in all of its forms.
REQUEST_BYTES = 32 * 1024
BODY_BYTE_BYTES = 8
TOKEN_BYTES = 96
OUTPUT_TOKEN_BYTES = 256
LOGPROB_BYTES = 512
NUMBER_BYTES = 16

_UNCHECKED_BYTES = 2 * 2**20  # by which a request may grow between looks at the process's own limits

# Not the loop's own threads, which the store needs in order to revoke a key.
_WORKERS = ThreadPoolExecutor(WORKER_THREADS, "request")


class Quota:
    """One tenant's. No refusal depends on what another tenant holds."""

    def __init__(self, limit: int = QUOTA_BYTES) -> None:
        self.limit = limit
        self.held = 0
        self.lock = threading.Lock()
        self.shelf_calls = asyncio.Semaphore(QUOTA_SHELF_CALLS)  # whose connections all tenants share
        self._threads = asyncio.Semaphore(QUOTA_THREADS)

    async def in_thread(self, work: Callable[[], ResultT]) -> ResultT:
        await self._threads.acquire()
        running = asyncio.get_running_loop().run_in_executor(_WORKERS, work)
        # A thread can't be cancelled, so hanging up must not give its turn back.
        running.add_done_callback(self._finish)
        return await asyncio.shield(running)

    def _finish(self, running: asyncio.Future[ResultT]) -> None:
        running.exception()  # or asyncio logs the failure of work that nobody waits for
        self._threads.release()


class Reservation:
    """One request's part of a quota. Any thread may add to it."""

    def __init__(self, quota: Quota) -> None:
        self.quota = quota
        self._size = 0
        self._checked_size = 0
        self._released = False

    def add(self, size: int) -> None:
        quota = self.quota
        with quota.lock:
            if self._released:
                raise ClientDisconnect  # which ends a thread's work for a request that is gone
            if self._size + size > quota.limit:
                raise InvalidRequest(
                    f"This request and its reply would take more than {quota.limit // 2**20} MiB of memory. "
                    "Send fewer inputs, or ask for fewer choices, tokens or logprobs.",
                    code="request_too_large",
                )
            if quota.held + size > quota.limit:
                raise RateLimited(
                    f"This tenant's open requests would take more than {quota.limit // 2**20} MiB of memory. "
                    "Try again when one has ended.",
                    code="memory_limit_exceeded",
                )
            self._size += size
            quota.held += size
        if self._size > self._checked_size + _UNCHECKED_BYTES:
            self._checked_size = self._size
            HEADROOM.require(self._size)

    def release(self) -> None:
        with self.quota.lock:
            self.quota.held -= self._size
            self._size, self._released = 0, True
