"""A decoder's disk tier, as the event loop sees it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from partywall.core.backend import DiskLoad
from partywall.core.errors import SetupError
from partywall.engine.cache.files import PageFiles
from partywall.engine.cache.tier import DiskTier
from partywall.engine.kernels.host import round_up
from partywall.engine.kernels.paged import PAGE_TOKENS
from partywall.engine.loop import Engine

log = logging.getLogger(__name__)

MAX_PAGES = 2**20
INDEX_BYTES = 512  # of memory, for each page on disk
SHUTDOWN_SECONDS = 60
ERASURE_SECONDS = 15
HUNG_SECONDS = 10

_BLOCK_BYTES = 4096
_PROBE_SECONDS = 1


class Spilling:
    def __init__(self, engine: Engine, files: PageFiles) -> None:
        self.tier = DiskTier(files, 0, PAGE_TOKENS)
        self._engine = engine
        self._files = files
        self._page_bytes = round_up(files.file_bytes, _BLOCK_BYTES)
        self._is_hung = False
        self._scanned: set[str] = set()
        self._probing: asyncio.Task[None] | None = None

    @property
    def broken_promises(self) -> set[str]:
        """Pages that wait for a hung disk stay in the working area, where they can keep others out."""
        return ({"P2"} if self._files.is_failing else set()) | ({"P7"} if self._is_hung else set())

    def start(self) -> None:
        """Its share of the folder is known only now, when all models are loaded."""
        share = self._files.folder.share
        if share < self._page_bytes:
            raise SetupError(
                f"disk_cache.size gives a decoder {share:,} bytes, and one page takes {self._page_bytes:,}: "
                "write a size such as 20GiB"
            )
        pages = min(share // self._page_bytes, MAX_PAGES)
        fix = "free some, or lower disk_cache.size"
        self._engine.memory.claim(self, pages * INDEX_BYTES, f"the index of {pages:,} pages on disk", fix)
        self.tier.retention.capacity = pages
        self._files.open()
        self._probing = asyncio.create_task(self._probe())

    async def fit(self) -> int:
        pages = min(self._files.folder.share // self._page_bytes, self.tier.retention.capacity)
        if pages < self.tier.retention.capacity:
            await self._engine.call(lambda: self.tier.shrink(pages))
        return pages * PAGE_TOKENS

    def give_up(self) -> None:
        self._files.close()
        self._files.folder.sweep()

    async def close(self) -> None:
        if self._probing:
            self._probing.cancel()
        if not await asyncio.to_thread(self._files.folder.flush, SHUTDOWN_SECONDS):
            log.warning("the disk took more than %d s, so some cached pages are lost", SHUTDOWN_SECONDS)
        self._files.close()

    async def scanned(self, tenant: str) -> None:
        """Wait until the tenant's pages from an earlier run can hit."""
        if tenant not in self._scanned:
            is_open = self._files.is_open
            await self._ask(lambda answer: self.tier.when_scanned(tenant, answer))
            if is_open:
                self._scanned.add(tenant)

    async def destroy(self, tenant: str) -> bool:
        """Remove the tenant's folder, after its last writes. False if that is not known to be done."""
        with suppress(TimeoutError):
            async with asyncio.timeout(ERASURE_SECONDS if self._files.is_open else 0):
                return bool(await self._ask(lambda answer: self._files.destroy(tenant, answer)))
        return False

    def load(self) -> DiskLoad:
        """Call it on the engine's thread."""
        retention = self.tier.retention
        return DiskLoad(
            capacity=retention.capacity * PAGE_TOKENS if self._files.is_open else 0,
            retained={name: pages * PAGE_TOKENS for name, pages in retention.counts().items()},
            allowances={name: pages * PAGE_TOKENS for name, pages in retention.allowances.items()},
            restored=self.tier.restored * PAGE_TOKENS,
            bad_pages=self._files.bad_pages,
            failed_writes=self._files.failed_writes,
        )

    async def _ask(self, question: Callable[[Callable[..., None]], None]) -> Any:
        """Run `question` on the engine's thread, and wait for it to call back."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # so that an answer may come after its asker has gone
        self._engine.post(lambda: question(lambda answer=None: future.set_result(answer)))
        return await asyncio.wrap_future(future)

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            self._files.probe()
            was_hung, self._is_hung = self._is_hung, self._files.folder.seconds_on_one_file > HUNG_SECONDS
            if self._is_hung and not was_hung:
                log.error("the disk tier in %s doesn't answer, so P7 doesn't hold", self._files.folder.path)
