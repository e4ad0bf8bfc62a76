"""The kernels on other processors: run for each x86 whose instructions this one has, and compiled for Arm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding, ir

from partywall.engine.kernels import dots, host

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
PROCESSORS = {
    "portable": ("generic", "+sse2"),
    "AVX2": ("haswell", AVX2),
    "AVX2 with VNNI": ("haswell", f"{AVX2},+avxvnni"),
    "AVX-512": ("skylake-avx512", AVX512),
    "AVX-512 with VNNI": ("cascadelake", f"{AVX512},+avx512vnni"),
}
EVERY_TIME = "AVX2"  # each takes a minute to compile


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ or not host.IS_X86, reason="names x86 targets")
@pytest.mark.parametrize(
    "path",
    [name if name == EVERY_TIME else pytest.param(name, marks=pytest.mark.soak) for name in PROCESSORS],
)
def test_other_processors(path):
    name, features = PROCESSORS[path]
    if not set(features.split(",")) <= set(host.TARGET[2]):
        pytest.skip(f"this processor can't run {path}")
    env = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-qx", str(Path(__file__).parent)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_arms_dot_product_compiles_to_one_instruction_a_register():
    module, words = ir.Module(), ir.VectorType(ir.IntType(32), 16)
    function = ir.Function(module, ir.FunctionType(words, [words] * 3), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(dots.Dot("Arm", dots._arm_bytes, lanes=4, tile_rows=6)(builder, *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+dotprod")
    assert machine.emit_assembly(binding.parse_assembly(str(module))).count("sdot") == 4
