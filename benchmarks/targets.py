"""What is measured: a server at a URL, or a library in this process."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARIES = ("onnxruntime", "onnxruntime-int8", "openvino", "sentence-transformers")
ISOLATIONS = ("keys", "salts", "shared")
OPTIONS = ("keys", "isolation", "pid", "only")


class BenchmarkError(Exception):
    """The run can't give a true figure."""


def first_error(error: BaseException) -> BaseException:
    """What a task raised, however many task groups it passed through."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@dataclass(frozen=True)
class Target:
    name: str
    url: str = ""  # empty for a library
    keys: tuple[str, ...] = field(default=(), repr=False)
    isolation: str = "shared"
    pid: int | None = None
    only: tuple[str, ...] = ()
    embedder: str = MINILM  # what a library loads, and what a server must have under the name `embed`

    def key(self, tenant: int) -> str | None:
        if self.isolation != "keys":
            return self.keys[0] if self.keys else None
        if tenant >= len(self.keys):
            raise BenchmarkError(
                f"{self.name} has {len(self.keys)} keys, and this needs at least {tenant + 1}"
            )
        return self.keys[tenant]

    def processes(self) -> list[psutil.Process]:
        if self.pid is None:
            return []
        try:
            server = psutil.Process(self.pid)
            return [server, *server.children(recursive=True)]
        except psutil.NoSuchProcess:
            raise BenchmarkError(f"{self.name} has no process {self.pid}") from None


def parse_target(text: str) -> Target:
    """Reads `NAME=URL[,OPTION=VALUE...]`, or the name of a library."""
    if text in LIBRARIES:
        return Target(text)
    (name, _, url), *pairs = (part.partition("=") for part in text.split(","))
    if not url.startswith(("http://", "https://")):
        raise BenchmarkError(f"{text} is neither NAME=URL nor one of {', '.join(LIBRARIES)}")
    options = {option: value for option, _, value in pairs}
    if unknown := [option for option in options if option not in OPTIONS]:
        raise BenchmarkError(f"{name}: unknown option {unknown[0]}; the options are {', '.join(OPTIONS)}")
    try:
        keys = Path(options["keys"]).read_text("utf-8-sig").split() if "keys" in options else []
        pid = int(options["pid"]) if "pid" in options else None
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"{name}: {error}") from None
    isolation = options.get("isolation", "keys" if len(keys) > 1 else "shared")
    if isolation not in ISOLATIONS:
        raise BenchmarkError(f"{name}: isolation is one of {', '.join(ISOLATIONS)}")
    only = options["only"].split("+") if "only" in options else []
    return Target(name, url.rstrip("/").removesuffix("/v1"), tuple(keys), isolation, pid, tuple(only))


def foreign_cpu_seconds(target: Target) -> float:
    """A running total of the CPU time that went to neither the target nor this process."""
    machine = psutil.cpu_times()._asdict()
    busy = sum(machine.get(kind, 0.0) for kind in ("user", "nice", "system", "steal"))
    ours = (process.cpu_times() for process in {psutil.Process(), *target.processes()})
    return float(busy - sum(times.user + times.system for times in ours))


@contextmanager
def others_paused(measured: Target, targets: Iterable[Target]) -> Iterator[None]:
    """Stops every other server whose pid is known, since an idle one may poll and take a core."""
    others = {process for target in targets for process in target.processes()} - set(measured.processes())
    try:
        for process in others:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in others:
            with suppress(psutil.NoSuchProcess):
                process.resume()
