"""What the processor that Numba targets can do, and where compiled code is kept."""

import os
import platform
import tempfile
from hashlib import sha256
from pathlib import Path

from llvmlite.binding import get_host_cpu_name
from numba.core import config
from numba.core.codegen import get_host_cpu_features

_features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_is_arm = platform.machine() in ("aarch64", "arm64")

TARGET = (platform.machine(), config.CPU_NAME or get_host_cpu_name(), _features)
IS_X86 = platform.machine() in ("x86_64", "AMD64")
HAS_FMA = _is_arm or "+fma" in _features
HAS_FLOAT16 = _is_arm or "+f16c" in _features

LANES = 16
"""Floats in the vectors of row-wise kernels: one cache line. LLVM splits them into the host's registers."""

TILE_ROWS = 6
PANEL = 64 if "+avx512f" in _features else 16
"""A tile of TILE_ROWS by PANEL sums fills three quarters of the registers of AVX-512, AVX2 and NEON."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _code_folder() -> str:
    """Numba notices edits only in a kernel's own file, so name the folder after all of them."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    folder = Path(config.CACHE_DIR or f"{cache}/partywall", f"kernels-{sha256(sources).hexdigest()[:16]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # a read-only home: compile at every start
        return tempfile.mkdtemp(prefix="partywall-kernels-")
    return str(folder)


config.CACHE_DIR = _code_folder()
