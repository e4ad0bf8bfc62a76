"""The memory that is left under this process's limits, for work that can't survive running out of it."""

import ctypes
import gc
import logging
import platform
import resource
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from partywall.core.errors import Unavailable

log = logging.getLogger(__name__)

SPARE_BYTES = 32 * 2**20  # for all that goes on meanwhile without a claim

Limit = Callable[[], int]
"""Gives the bytes that are left under one limit now."""

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def too_little_memory() -> Unavailable:
    return Unavailable(
        "The server has too little memory left for a request this large. Send less, or try again.",
        code="insufficient_memory",
    )


class Headroom:
    """Safe to use from several threads. With no limits, it reads nothing and refuses nothing."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self.limits = limits
        self._claimed = 0
        self._released = threading.Condition()

    def has(self, size: int) -> bool:
        return all(self._claimed + size + SPARE_BYTES <= left() for left in self.limits)

    def require(self, size: int) -> None:
        """Refuses at once if that much is not left. It sets nothing aside."""
        if self.has(size):
            return
        gc.collect()  # a failed request's tokens stay in a cycle with its traceback
        if _GLIBC:
            _GLIBC.malloc_trim(0)  # what earlier work freed still counts as used
        if self.has(size):
            return
        fields = {
            "needed_mb": (size + SPARE_BYTES) // 10**6,
            "left_mb": (min(left() for left in self.limits) - self._claimed) // 10**6,
        }
        log.warning("a request was refused: raise this process's memory limit", extra={"fields": fields})
        raise too_little_memory()

    @contextmanager
    def claim(self, size: int) -> Iterator[None]:
        """Sets that much aside for the block. If it must, it first waits for other claims to end."""
        with self._released:
            self._released.wait_for(lambda: not self._claimed or self.has(size))
            self.require(size)
            self._claimed += size
        try:
            yield
        finally:
            with self._released:
                self._claimed -= size
                self._released.notify_all()


def process_limits() -> list[Limit]:
    """Those of `ulimit -v` and `ulimit -d`."""

    def left(limit: int, measure: str) -> int:
        return limit - int(getattr(psutil.Process().memory_info(), measure))

    return [
        partial(left, limit, measure)
        for kind, measure in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def cgroup_limits(
    memberships: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> list[Limit]:
    """Of its own group and each above it, in either version. A container sees its own as the top one."""
    limits: list[Limit] = []
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers == "memory":
            limit_file, usage_file, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        elif not controllers:
            limit_file, usage_file, prefix = "memory.max", "memory.current", ""
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (mount / controllers / each for each in (own, *own.parents)):
            left = partial(_left_in_group, group / limit_file, group / usage_file, prefix)
            with suppress(OSError, ValueError):  # it isn't mounted here, or its limit is "max"
                if int((group / limit_file).read_text()) < psutil.virtual_memory().total:
                    left()
                    limits.append(left)
    return limits


def _left_in_group(limit: Path, usage: Path, prefix: str) -> int:
    """The usage includes cached files, which the kernel drops before it kills."""
    stats = dict(line.split() for line in usage.with_name("memory.stat").read_text().splitlines())
    cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    most = limit.read_text().strip()  # which may have been changed since the start
    return (sys.maxsize if most == "max" else int(most)) - int(usage.read_text()) + cached


def _find_limits() -> list[Limit]:
    if sys.platform != "linux":
        return []
    if (limits := process_limits()) and _GLIBC:
        # Or each thread reserves 64 MB of addresses, and one that can't takes a page for each allocation.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
    return limits + cgroup_limits()


HEADROOM = Headroom(_find_limits())  # on import, which is before the server starts a thread
