"""The engine's one thread. All models take turns on it, and nothing else touches their state."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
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

    def step(self) -> None:
        """Do one short batch."""

    def tidy(self) -> None:
        """Called about once a second, busy or not."""

    def end(self, error: PartywallError, tenant: str | None = None) -> None: ...


class Engine:
    """Gives the next step to the busy lane that has had the least time. Other threads only post to it."""

    def __init__(self, threads: int | None = None) -> None:
        self.team = Team(threads or usable_cores())
        self.memory = MemoryBudget()
        self._lanes: list[Lane] = []
        self._fair: FairShare[Lane] = FairShare()
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="partywall-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def add(self, lane: Lane) -> None:
        self.post(lambda: self._lanes.append(lane))

    def remove(self, lane: Lane) -> None:
        self.post(lambda: lane.end(Unavailable("The server is shutting down.")))
        self.post(lambda: self._lanes.remove(lane))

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
            # Models share by time, since a token of one may cost a hundred of another.
            if busy := self._fair.order(lane for lane in self._lanes if lane.busy):
                started = time.monotonic()
                _survive(busy[0].step, busy[0])
                self._fair.charge(busy[0], time.monotonic() - started)
            if time.monotonic() - tidied >= _TIDY_SECONDS:
                tidied = time.monotonic()
                for lane in self._lanes:
                    _survive(lane.tidy, lane)

    def _read_inbox(self) -> bool:
        """Run what was posted, waiting for it if there is no work. False once the engine is closed."""
        wait = not any(lane.busy for lane in self._lanes)
        try:
            while action := self._inbox.get(wait, _TIDY_SECONDS):
                _survive(action)
                wait = False
        except Empty:
            return True
        return False


def _survive(action: Callable[[], object], lane: Lane | None = None) -> None:
    """Lanes fail single requests themselves. What escapes them is our bug, and must leave nobody waiting."""
    try:
        action()
    except Exception:
        log.exception("the engine failed outside any one request")
        if lane:
            _survive(lambda: lane.end(Fault("The engine failed.")))
