"""The commands that start a server with a disk tier, on a tiny model."""

import json
import subprocess
import sys

import pytest

from benchmarks import restore
from benchmarks.client import Reply
from benchmarks.targets import BenchmarkError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they drop files from Linux's cache")


def benchmark(command, folder):
    saved = folder / "figures.json"
    arguments = [*command.split(), "--model=tiny", "--runs=1", f"--json={saved}"]
    done = subprocess.run([sys.executable, "-m", "benchmarks", *arguments], capture_output=True, text=True)
    return done, json.loads(saved.read_text()) if saved.exists() else None


def test_conversations_that_outgrow_memory_hit_their_history(tmp_path):
    done, _ = benchmark(
        "conversations --tenants=40 --prefix-tokens=32 --output-tokens=40 --kv-mib=1", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "80 of 80 later turns hit" in done.stderr


def test_restore_times_each_way_once_a_run(tmp_path):
    done, report = benchmark("restore --tokens=200", tmp_path)
    if "set TMPDIR" in done.stderr:
        pytest.skip("the temporary folder is not on a disk")
    assert done.returncode == 0, done.stderr
    samples = report["comparisons"][0]["samples"]
    assert {name: len(times) for name, times in samples.items()} == {"restored": 1, "computed": 1}


@pytest.mark.parametrize(
    ("again", "read_bytes", "complaint"),
    [
        (Reply(0, 16, [{"text": "a"}]), 100, "16 tokens came back"),
        (Reply(0, 32, [{"text": "b"}]), 100, "another reply"),
        (Reply(0, 32, [{"text": "a"}]), 99, "read 99 bytes from the device"),
    ],
)
def test_a_restore_that_is_partial_wrong_or_from_memory_gives_no_figure(again, read_bytes, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        restore.check(
            again, Reply(0, 0, [{"text": "a"}]), due_tokens=32, read_bytes=read_bytes, due_bytes=100
        )


@pytest.mark.soak
def test_disk_scaling_restarts_on_ten_times_the_tenants(tmp_path):
    done, report = benchmark("disk-scaling --tenants=2 --tokens=64", tmp_path)
    assert done.returncode == 0, done.stderr
    small, large = report["restarts"]
    assert (small["tenants"], large["tenants"]) == (2, 20)
    assert large["files"] > small["files"] > 0
