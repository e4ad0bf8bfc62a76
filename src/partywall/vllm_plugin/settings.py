"""What `partywall vllm`, the scheduler and the workers tell each other, through a private folder."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from partywall.core.declaration import read_prefixes, spell_prefixes
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.core.retention import Eviction

FOLDER_VARIABLE = "PARTYWALL_VLLM_FOLDER"


@dataclass(frozen=True, slots=True)
class Settings:
    prefixes: tuple[SharedPrefix, ...] = ()
    eviction: Eviction = "reserved"
    working_share: float = 0.5
    pinned_tokens: int | None = None  # None: what `prefixes` take when the replica starts
    spare_pages: int = 0  # are added to that default, for prefixes that may grow
    secret_variable: str | None = None  # the name only, so that the secret is in no file


class Handover:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings = folder / "settings.json"
        self._refusal = folder / "refusal.txt"
        self._engine = folder / "engine.pid"
        self._seen: tuple[int, int] | None = None

    @classmethod
    def from_environment(cls) -> Self:
        if FOLDER_VARIABLE not in os.environ:
            raise SetupError("the plug-in has no settings: start vLLM with `partywall vllm`")
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def write(self, settings: Settings) -> None:
        fields = asdict(replace(settings, prefixes=())) | {"prefixes": spell_prefixes(settings.prefixes)}
        _write_whole(self._settings, json.dumps(fields))

    def read_if_new(self) -> Settings | None:
        """The settings, if they were written since the last call. Otherwise this costs one `stat`."""
        try:
            stat = self._settings.stat()
            if self._seen == (stat.st_ino, stat.st_mtime_ns):
                return None
            fields = json.loads(self._settings.read_bytes())
        except FileNotFoundError:  # a cleaner of temporary files must not stop a running server
            return None
        self._seen = stat.st_ino, stat.st_mtime_ns
        return Settings(**fields | {"prefixes": read_prefixes(fields["prefixes"])})

    def refuse(self, error: SetupError) -> None:
        """Leave the reason for the launcher to print, since vLLM buries it in tracebacks."""
        self._refusal.write_text(str(error))

    def refusal(self) -> SetupError | None:
        return SetupError(self._refusal.read_text()) if self._refusal.exists() else None

    def report_engine(self, pid: int) -> None:
        _write_whole(self._engine, str(pid))

    def engine(self) -> int | None:
        """The process that the scheduler runs in, once it has started."""
        return int(self._engine.read_text()) if self._engine.exists() else None

    def report_zeroing(self, rank: int, finding: str) -> None:
        _write_whole(self._folder / f"zeroing-{rank}.txt", finding)

    def zeroing_report(self, rank: int) -> str | None:
        report = self._folder / f"zeroing-{rank}.txt"
        return report.read_text() if report.exists() else None


def _write_whole(file: Path, text: str) -> None:
    """Another process may read it at any moment."""
    draft = file.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(file)
