"""Compiles each schema once in another process, before any backend sees it.

llguidance doesn't bound its own time: 500 patternProperties take it a minute. A thread can't be stopped,
and a process can. Nothing of a trial is kept, so its speed says nothing about anyone's earlier schemas.
"""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from weakref import WeakValueDictionary

from partywall.core.errors import Fault
from partywall.core.jobs import Constraint
from partywall.text.schemas import unusable

COMPILE_SECONDS = 1.0  # of CPU time, so a busy machine refuses the same schemas as an idle one


class Trial:
    """The process starts at first use, and ends with this one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "partywall-trial")
        self._process: subprocess.Popen[bytes] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def check(self, constraint: Constraint, tenant: str) -> None:
        # Each tenant has one place in the queue, so its slow schemas hold up others for one trial at most.
        async with self._turns.setdefault(tenant, asyncio.Lock()):
            reason = await asyncio.wrap_future(self._thread.submit(self._try, constraint))
        if reason:
            raise unusable(reason, constraint.param)

    def _try(self, constraint: Constraint) -> str | None:
        if self._process is None or self._process.poll() is not None:
            self._start()
        answer = self._exchange(json.dumps(astuple(constraint)).encode() + b"\n")
        if not answer:
            return f"it is too complex to compile in {COMPILE_SECONDS:g} s"
        reason: str | None = json.loads(answer)
        return reason

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "partywall.text.grammar", str(COMPILE_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a crash may quote the schema
            start_new_session=True,
        )
        if not self._exchange(b""):
            raise Fault("The schema compiler didn't start.")

    def _exchange(self, line: bytes) -> bytes:
        """The next line from the process, or nothing if it has ended."""
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise RuntimeError("the process has no pipes")
        with suppress(BrokenPipeError):
            process.stdin.write(line)
            process.stdin.flush()
        if not (answer := process.stdout.readline()):
            process.communicate()
        return answer
