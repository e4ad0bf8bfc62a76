"""One decoder's pages as sealed files. It is the disk tier's `PageStore`."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from partywall.core.scope import Scope
from partywall.engine.cache.folder import DiskFolder, Steps, folder_name, remove_others, remove_tree
from partywall.engine.cache.sealing import SEAL_BYTES, PageSealer
from partywall.engine.kernels.paged import KVPages

log = logging.getLogger(__name__)

_PAGE_NAME = re.compile(r"[0-9a-f]{64}")
_FOUND_AT_A_TIME = 256


class PageFiles:
    """Nothing is synced, since a file that a crash cut short fails its check like any other bad one."""

    def __init__(
        self,
        folder: DiskFolder,
        model: str,
        kv: KVPages,
        sealer: PageSealer,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        """`post` runs a callback on the engine's thread."""
        self.folder = folder
        self.file_bytes = kv.bytes_of(0).nbytes + SEAL_BYTES
        self.bad_pages = 0
        self.failed_writes = 0
        self._path = folder.add_model(model, self)
        self._kv = kv
        self._sealer = sealer
        self._post = post
        self._tenants: set[str] = set()
        self._failed_in: Path | None = None
        self._is_probing = False
        # The pool's clock starts anew with the machine, and a file's times don't.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    @property
    def is_open(self) -> bool:
        return self.folder.is_held_by(self._path, self)

    @property
    def is_failing(self) -> bool:
        return self._failed_in is not None

    def open(self) -> None:
        self.folder.take(self._path, self)

    def close(self) -> None:
        self.folder.leave(self._path, self)

    def keep_only(self, tenants: Collection[str]) -> None:
        names = set(map(folder_name, tenants))
        is_sweep_due = not self._tenants or not self._tenants <= names
        self._tenants |= names  # in place, for a sweep that is under way
        self._tenants &= names
        if is_sweep_due:
            self.folder.submit(self, remove_others(self._path, self._tenants))

    def scan(
        self, tenant: str, found: Callable[[Mapping[bytes, int]], None], done: Callable[[], None]
    ) -> None:
        def job() -> Steps:
            batch: dict[bytes, int] = {}
            with suppress(OSError), os.scandir(self._folder_of(tenant)) as entries:
                for entry in entries:
                    if _PAGE_NAME.fullmatch(entry.name) and (used_ns := self._last_use(entry)) is not None:
                        batch[bytes.fromhex(entry.name)] = used_ns
                    if len(batch) == _FOUND_AT_A_TIME:
                        self._post(partial(found, batch))
                        batch = {}
                    yield
            self._post(partial(found, batch))
            self._post(done)

        self.folder.submit(tenant, job())

    def write(self, scope: Scope, key: bytes, page: int, used_ns: int, done: Callable[[bool], None]) -> None:
        def job() -> Steps:
            sealed = self._sealer.seal(scope, key, self._kv.bytes_of(page))
            is_written = self._write(self._file(scope.tenant.name, key), sealed, used_ns)
            self.failed_writes += not is_written
            self._post(partial(done, is_written))
            yield

        self.folder.submit(scope.tenant.name, job())

    def read(self, scope: Scope, pages: Mapping[bytes, int], done: Callable[[int], None]) -> None:
        def job() -> Steps:
            files = [self._file(scope.tenant.name, key) for key in pages]
            for file in files:
                _start_reading(file)
            good = 0
            for file, (key, page) in zip(files, pages.items(), strict=True):
                if (data := self._sealer.open(scope, key, self._read(file))) is None:
                    self.bad_pages += 1
                    break
                self._kv.bytes_of(page)[:] = data
                good += 1
                yield
            self._post(partial(done, good))

        self.folder.submit(scope.tenant.name, job())

    def touch(self, tenant: str, key: bytes, used_ns: int) -> None:
        def job() -> Steps:
            with suppress(OSError):
                self._set_last_use(self._file(tenant, key), used_ns)
            yield

        self.folder.submit(tenant, job())

    def delete(self, tenant: str, keys: Sequence[bytes]) -> None:
        def job() -> Steps:
            for file in (self._file(tenant, key) for key in keys):
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    self._note(error, file)
                yield

        self.folder.submit(tenant, job())

    def destroy(self, tenant: str, done: Callable[[bool], None]) -> None:
        """Remove the tenant's folder, and say whether that worked."""

        def job() -> Steps:
            is_gone = False
            with suppress(OSError):
                yield from remove_tree(self._folder_of(tenant))
                is_gone = True
            self._post(partial(done, is_gone))

        self.folder.submit(tenant, job())

    def probe(self) -> None:
        """Try a write of a page's size where the disk last failed, since no tenant may have one to make."""

        def job(file: Path) -> Steps:
            if self._write(file, bytes(self.file_bytes), time.monotonic_ns()):
                log.info("the disk tier works again")
                self._failed_in = None
            with suppress(OSError):
                file.unlink()
            self._is_probing = False
            yield

        if self._failed_in and not self._is_probing:
            self._is_probing = True
            self.folder.submit(self, job(self._failed_in / "probe"))

    def _folder_of(self, tenant: str) -> Path:
        return self._path / folder_name(tenant)

    def _file(self, tenant: str, key: bytes) -> Path:
        return self._folder_of(tenant) / key.hex()

    def _last_use(self, entry: os.DirEntry[str]) -> int | None:
        """None for a file that can't be a page of this model, which is removed."""
        with suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            if status.st_size == self.file_bytes:
                return min(status.st_mtime_ns - self._epoch_ns, time.monotonic_ns())
            self.bad_pages += 1
            Path(entry).unlink()
        return None

    def _set_last_use(self, file: Path, used_ns: int) -> None:
        os.utime(file, ns=(used_ns + self._epoch_ns,) * 2)

    def _read(self, file: Path) -> bytes:
        try:
            with file.open("rb", buffering=0) as opened:
                return opened.read(self.file_bytes + 1)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._note(error, file)
            return b""

    def _write(self, file: Path, data: bytes, used_ns: int) -> bool:
        try:
            self.folder.path.mkdir(0o700, parents=True, exist_ok=True)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            self._set_last_use(file, used_ns)
        except OSError as error:
            self._note(error, file)
            return False
        return True

    def _note(self, error: OSError, file: Path) -> None:
        if not self.is_failing:
            log.error("the disk tier in %s fails, so P2 doesn't hold: %s", self.folder.path, error.strerror)
        self._failed_in = file.parent


def _start_reading(file: Path) -> None:
    """A disk is several times as fast when it has many reads at once."""
    with suppress(OSError, AttributeError), file.open("rb", buffering=0) as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
