"""The disk tier's folder, which one server has at a time, and the thread that does all of its work."""

import fcntl
import logging
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from hashlib import sha256
from math import inf
from pathlib import Path

from partywall.config.disk import DiskCacheConfig
from partywall.core.errors import SetupError

log = logging.getLogger(__name__)

Steps = Iterator[None]
"""Work that yields after each file, so that tenants take turns on the disk."""

_RETRY_SECONDS = 1.0
_OUR_NAMES = re.compile(r"[0-9a-f]{32}")


def folder_name(name: str) -> str:
    """For a model or a tenant, whose own name may not suit a file system."""
    return sha256(name.encode()).hexdigest()[:32]


class DiskFolder:
    """Holds `pages/MODEL/TENANT/KEY`, and deletes nothing that isn't named like that."""

    def __init__(self, config: DiskCacheConfig) -> None:
        self.path = config.path / "pages"
        self._size = config.size
        self._models: dict[str, list[object]] = {}  # each folder's users, of which the last holds it
        self._jobs: dict[Hashable, deque[Steps]] = {}  # by party, in the order of their turns
        self._changed = threading.Condition()
        self._is_closed = False
        self._busy_since = inf
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise SetupError(f"can't use {config.path} for disk_cache: {error.strerror}") from None
        if config.size > (total := shutil.disk_usage(self.path).total):
            log.warning("disk_cache.size is %d bytes, and its whole disk has only %d", config.size, total)
        self.is_open = self._try_lock()
        if not self.is_open:
            log.warning(
                "another server has %s, so this one keeps no page on disk until it stops", config.path
            )
        self._thread = threading.Thread(target=self._run, name="partywall-disk", daemon=True)
        self._thread.start()

    @property
    def seconds_on_one_file(self) -> float:
        return max(0, time.monotonic() - self._busy_since)

    @property
    def share(self) -> int:
        """The bytes that each model may use."""
        return self._size // len(self._models)

    def add_model(self, name: str, user: object) -> Path:
        """During a reload a name has two users. The folder is the later one's from when it calls `take`."""
        self._models.setdefault(folder_name(name), []).insert(0, user)
        return self.path / folder_name(name)

    def take(self, path: Path, user: object) -> None:
        self._models[path.name] = [*(each for each in self._models[path.name] if each is not user), user]
        self.sweep()

    def is_held_by(self, path: Path, user: object) -> bool:
        return self.is_open and self._models.get(path.name, [None])[-1] is user

    def leave(self, path: Path, user: object) -> None:
        if others := [each for each in self._models.get(path.name, ()) if each is not user]:
            self._models[path.name] = others
        else:
            self._models.pop(path.name, None)

    def sweep(self) -> None:
        """Remove the pages of all but the models that are here."""
        self.submit(self, remove_others(self.path, self._models))

    def submit(self, party: Hashable, job: Steps) -> None:
        """One party's jobs run in order."""
        with self._changed:
            self._jobs.setdefault(party, deque()).append(job)
            self._changed.notify_all()

    def flush(self, seconds: float) -> bool:
        """Blocks until no job is left, and says whether that came in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._jobs and self.is_open), seconds)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(2 * _RETRY_SECONDS)  # a hung disk must not hold the process

    def _try_lock(self) -> bool:
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _run(self) -> None:
        while not (self.is_open or self._is_closed):
            time.sleep(_RETRY_SECONDS)
            self.is_open = self._try_lock()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if self._is_closed:
                    break
                party, jobs = next(iter(self._jobs.items()))
            self._busy_since = time.monotonic()
            is_done = _advance(jobs[0])
            self._busy_since = inf
            with self._changed:
                if is_done:
                    jobs.popleft()
                del self._jobs[party]
                if jobs:
                    self._jobs[party] = jobs
                self._changed.notify_all()
        os.close(self._lock)


def _advance(job: Steps) -> bool:
    """Whether that was its last step."""
    try:
        next(job)
        return False
    except StopIteration:
        return True
    except Exception:
        log.exception("a job of the disk tier failed")
        return True


def remove_others(parent: Path, names: Collection[str]) -> Steps:
    """Remove the folders in `parent` that we made, and that are not among `names` when their turn comes."""
    with suppress(FileNotFoundError):
        for folder in list(parent.iterdir()):
            if _OUR_NAMES.fullmatch(folder.name) and folder.name not in names:
                yield from remove_tree(folder)


def remove_tree(path: Path) -> Steps:
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            with os.scandir(path) as entries:
                for entry in entries:
                    yield from remove_tree(Path(entry))
            path.rmdir()
        else:
            path.unlink()
    yield
