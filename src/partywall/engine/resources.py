"""The cores and the memory that this process may use, inside a container or not."""

import os
from math import ceil
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from partywall.core.errors import SetupError
from partywall.headroom import HEADROOM

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores: a second thread on one adds no arithmetic, and more than the quota only wait."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        limits.append(ceil(quota[0] / quota[1]))
    return min(limits)


class MemoryBudget:
    """Memory is touched only as it is used, so a shortage would otherwise show as a kill under load."""

    def __init__(self) -> None:
        limits = [psutil.virtual_memory().available, *(left() for left in HEADROOM.limits)]
        self._size: int = max(0, min(limits))
        self._claims: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    @property
    def left(self) -> int:
        return self._size - sum(self._claims.values())

    def claim(self, owner: object, size: int, what: str, fix: str) -> None:
        """It lasts as long as its owner does, as the memory itself does."""
        if size > self.left:
            raise SetupError(
                f"{what} needs {size / 1e6:,.0f} MB of memory and {self.left / 1e6:,.0f} MB is free: {fix}"
            )
        self._claims[owner] = self._claims.get(owner, 0) + size


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file. "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
