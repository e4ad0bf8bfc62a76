"""A partywall server of the benchmark's own, which can be stopped and started again on the same folder."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import kv_token_bytes
from benchmarks.client import CHAT_MODEL
from benchmarks.targets import BenchmarkError, Target
from partywall.checkpoint.hub import Checkpoint
from partywall.tenancy.store import Store

PAGE_TOKENS = 16
START_SECONDS = STOP_SECONDS = 300
# No page may expire in a run, however slow the machine.
CACHE_TTL = 86_400.0
# The disk tier is larger than its pages need, so that sealing and the file system's blocks evict none.
DISK_MARGIN = 4


def whole_pages(tokens: int) -> int:
    """How many of so many tokens fill whole pages."""
    return tokens // PAGE_TOKENS * PAGE_TOKENS


class Deployment:
    def __init__(
        self, folder: Path, checkpoint: Checkpoint, *, tenants: int, disk_tokens: int = 0, **model: Any
    ) -> None:
        """The disk tier has room for `disk_tokens` of each tenant's. `model` has the model's settings."""
        folder.mkdir(parents=True)
        self._config, self._log = folder / "partywall.yaml", folder / "server.log"
        self._disk = folder / "pages"
        with closing(Store.open(folder / "data")) as store:  # a command for each tenant would take minutes
            self._keys = tuple(store.add_tenant(f"t{index}", cache_ttl=CACHE_TTL) for index in range(tenants))
        models = [{"name": CHAT_MODEL, "source": str(checkpoint.folder), **model}]
        config = {"port": 0, "admin_port": 0, "data_dir": "data", "models": models}
        if disk_tokens:
            size = DISK_MARGIN * tenants * disk_tokens * kv_token_bytes(checkpoint)
            config["disk_cache"] = {"path": str(self._disk), "size": size}
        self._config.write_text(json.dumps(config))

    @contextmanager
    def running(self) -> Iterator[Target]:
        """It ends with a clean shutdown, which moves the pages in memory to disk."""
        command = [sys.executable, "-m", "partywall", "serve", "--config", str(self._config)]
        with self._log.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                yield Target("partywall", self._url_when_ready(process), self._keys, "keys", process.pid)
                process.terminate()
                if process.wait(STOP_SECONDS):
                    raise self._failure("didn't stop cleanly")
            finally:
                process.kill()

    def files(self) -> list[Path]:
        return [path for path in self._disk.rglob("*") if path.is_file()]

    def drop_file_cache(self) -> None:
        """Makes the system read the disk tier's files from the device next time. Linux only."""
        os.sync()  # it keeps what isn't written yet
        for path in self.files():
            try:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            except FileNotFoundError:  # a running server has just removed it
                continue

    def _url_when_ready(self, process: subprocess.Popen[bytes]) -> str:
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if ready := re.search(r"^Ready on (\S+)\n", self._log.read_text(errors="replace"), re.MULTILINE):
                return ready[1]
            time.sleep(0.01)
        raise self._failure("didn't start")

    def _failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"partywall {what}\n{self._log.read_text(errors='replace')[-2000:]}")
