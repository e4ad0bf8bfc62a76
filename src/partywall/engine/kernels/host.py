"""What the processor that Numba targets can do."""

import ctypes
import platform

from llvmlite.binding import get_host_cpu_name
from numba.core import config
from numba.core.codegen import get_host_cpu_features

_features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_is_arm = platform.machine() in ("aarch64", "arm64")

TARGET = (platform.machine(), config.CPU_NAME or get_host_cpu_name(), _features)
IS_X86 = platform.machine() in ("x86_64", "AMD64")
HAS_FMA = _is_arm or "+fma" in _features
HAS_FLOAT16 = _is_arm or "+f16c" in _features
HAS_AVX2 = "+avx2" in _features
HAS_AVX512 = "+avx512bw" in _features
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _features
HAS_ARM_DOT = "+dotprod" in _features

LANES = 16
"""Floats in the vectors of row-wise kernels: one cache line. LLVM splits them into the host's registers."""

TILE_ROWS = 6
PANEL = 64 if HAS_AVX512 else 16
"""A tile of TILE_ROWS by PANEL sums fills three quarters of the registers of AVX-512, AVX2 and NEON."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _is_amx_granted() -> bool:
    """Linux lets a process use AMX's registers only once it has asked for them."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


HAS_AMX = "+amx-int8" in _features and HAS_AVX512 and platform.system() == "Linux" and _is_amx_granted()
