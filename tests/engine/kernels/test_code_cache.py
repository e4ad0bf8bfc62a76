import errno
from pathlib import Path

import numpy as np
import pytest

from partywall.engine.kernels import code_cache
from partywall.engine.kernels.compiler import compile_kernel


def double(values):
    values[0] *= 2


def start(dtype=np.int64):
    """Runs the kernel as a new process would, and says whether it came from the disk."""
    kernel, values = compile_kernel.__wrapped__(double, (np.dtype(dtype),)), np.array([21], dtype)
    kernel.ctypes(values.ctypes.data_as(kernel.ctypes.argtypes[0]))
    assert values[0] == 42
    return bool(kernel.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "FOLDER", tmp_path / "kernels")
    return code_cache.FOLDER


def flip_a_bit_of_machine_code(data):
    place = data.index(b"\x7fELF" if b"\x7fELF" in data else b"\xcf\xfa\xed\xfe") + 66
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:500] + bytes(1000) + data[1500:],
    "flipped": flip_a_bit_of_machine_code,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, caplog, damage):
    start()
    (file,) = folder.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [start(), start()] == [False, True]
    assert caplog.text.count(f"{file} is damaged") == 1


def test_one_kernels_file_is_not_run_for_another(folder):
    assert [start(np.int64), start(np.float32)] == [False, False]
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert sorted([start(np.int64), start(np.float32)]) == [False, True]


def test_a_full_folder_is_still_read_and_is_left_clean(folder, monkeypatch, caplog):
    def fail(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    start()
    monkeypatch.setattr(Path, "write_bytes", fail)
    assert [start(), start(np.int32), start(np.int32)] == [True, False, False]
    assert len(list(folder.iterdir())) == 1
    assert caplog.text.count("No space left on device") == 1


def test_a_folder_that_cannot_be_made(folder, caplog):
    folder.touch()
    assert not start()
    assert "can't keep kernels" in caplog.text
