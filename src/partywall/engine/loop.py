"""The engine's one thread. All models take turns on it, and nothing else touches their state."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from partywall.core.errors import Fault, PartywallError, Unavailable
from partywall.core.fairness import FairShare
from partywall.engine.kernels.program import Team
from partywall.engine.resources import MemoryBudget, usable_cores

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_TIDY_SECONDS = 1.0


class Lane(Protocol):
    """One model's work."""

    @property
    def busy(self) -> bool: ...

    def step(self) -> bool:
        """Do one short batch. False if it can do nothing until something is posted, as by the disk."""

    def tidy(self) -> None:
        """Called about once a second, busy or not."""

    def end(self, error: PartywallError, tenant: str | None = None) -> None: ...


class Engine:
    """Gives the next step to the busy lane that has had the least time. Other threads only post to it."""

    def __init__(self, threads: int | None = None) -> None:
        self.team = Team(threads or usable_cores())
        self.memory = MemoryBudget()
        self._lanes: list[Lane] = []
        self._stalled: set[Lane] = set()
        self._fair: FairShare[Lane] = FairShare()
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="partywall-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def add(self, lane: Lane) -> None:
        self.post(lambda: self._lanes.append(lane))

    async def remove(self, lane: Lane) -> None:
        """It need not have been added."""

        def remove() -> None:
            self._lanes = [other for other in self._lanes if other is not lane]
            lane.end(Unavailable("The server is shutting down."))

        await self.call(remove)

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the engine's thread, between two steps."""
        self._inbox.put(action)

    async def call(self, action: Callable[[], ResultT]) -> ResultT:
        future: Future[ResultT] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self.post(run)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self.team.close()

    def _run(self) -> None:
        tidied = time.monotonic()
        while self._read_inbox():
            # After the inbox, so that nothing expires for which a request came during the last step.
            if time.monotonic() - tidied >= _TIDY_SECONDS:
                tidied = time.monotonic()
                self._stalled.clear()
                for lane in self._lanes:
                    _survive(lane.tidy, lane)
            # Models share by time, since a token of one may cost a hundred of another.
            if ready := self._fair.order(self._ready()):
                started = time.monotonic()
                if not _survive(ready[0].step, ready[0]):
                    self._stalled.add(ready[0])
                self._fair.charge(ready[0], time.monotonic() - started)

    def _ready(self) -> list[Lane]:
        return [lane for lane in self._lanes if lane.busy and lane not in self._stalled]

    def _read_inbox(self) -> bool:
        """Run what was posted so far, waiting for it if there is no work. False once the engine is closed."""
        with suppress(Empty):
            for _ in range(self._inbox.qsize() or not self._ready()):
                if (action := self._inbox.get(timeout=_TIDY_SECONDS)) is None:
                    return False
                _survive(action)
                self._stalled.clear()
        return True


def _survive(action: Callable[[], object], lane: Lane | None = None) -> object:
    """Lanes fail single requests themselves. What escapes them is our bug, and must leave nobody waiting."""
    try:
        return action()
    except Exception:
        log.exception("the engine failed outside any one request")
        if lane:
            _survive(lambda: lane.end(Fault("The engine failed.")))
        return None
