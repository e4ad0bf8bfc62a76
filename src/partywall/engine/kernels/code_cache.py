"""Keeps compiled kernels on disk, each in one file that begins with a checksum.

Numba's own cache runs whatever its files hold, and two processes that add to its index at once can leave
one kernel's code under another's name.
"""

import inspect
import logging
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config, serialize
from numba.core.compiler import CompileResult

from partywall.engine.kernels import host

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = sha256().digest_size


def _code_folder() -> Path:
    """A kernel holds routines from other files and depends on AMX's grant, so the name holds both."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in files) + bytes([host.HAS_AMX])
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(config.CACHE_DIR or f"{home}/partywall", f"kernels-{sha256(sources).hexdigest()[:16]}")


FOLDER = _code_folder()


class CodeCache:
    """One function's. Numba calls the two public methods."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """None has Numba compile it."""
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, code):
            log.warning("%s is damaged, so its kernel is compiled again", path)
            return None
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # addresses, which hold only in this process
            return
        path, code = self._path(signature, compiled.codegen), serialize.dumps(compiled._reduce())
        draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")  # so that no other server reads half a file
        try:
            FOLDER.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        except OSError as error:
            _warn_once(FOLDER, error.strerror)
            with suppress(OSError):
                draft.unlink()

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        source = Path(inspect.getfile(function)).read_bytes(), function.__code__.co_firstlineno
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = repr((source, closure, str(signature), codegen.magic_tuple(), versions))
        return FOLDER / f"{function.__name__}-{sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(path: Path, code: bytes) -> bytes:
    """Of the name too, since another kernel's whole file is no better than a damaged one."""
    return sha256(path.name.encode() + code).digest()


@cache
def _warn_once(folder: Path, cause: str) -> None:
    log.warning(
        "can't keep kernels in %s (%s), so the next start compiles them again: set NUMBA_CACHE_DIR",
        *(folder, cause),
    )
