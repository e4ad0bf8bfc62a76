"""The kernels' tests again, compiled for each x86 processor whose instructions this one has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from partywall.engine.kernels import host

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
PROCESSORS = {
    "portable": ("generic", "+sse2"),
    "AVX2": ("haswell", AVX2),
    "AVX2 with VNNI": ("haswell", f"{AVX2},+avxvnni"),
    "AVX-512": ("skylake-avx512", AVX512),
    "AVX-512 with VNNI": ("cascadelake", f"{AVX512},+avx512vnni"),
}
EVERY_TIME = ("portable", "AVX2")  # each takes most of a minute to compile


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ or not host.IS_X86, reason="names x86 targets")
@pytest.mark.parametrize(
    "path",
    [name if name in EVERY_TIME else pytest.param(name, marks=pytest.mark.soak) for name in PROCESSORS],
)
def test_other_processors(path):
    name, features = PROCESSORS[path]
    if not set(features.split(",")) <= set(host.TARGET[2]):
        pytest.skip(f"this processor can't run {path}")
    env = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-qx", str(Path(__file__).parent)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
