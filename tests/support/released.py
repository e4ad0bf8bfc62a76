"""The first release's code, taken from git."""

import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE = "10547a8"


def released_environment(folder):
    """The environment in which `partywall` is the released one."""
    archive = ["git", "archive", "-o", folder / "src.tar", RELEASE, "src"]
    if subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True).returncode:
        pytest.skip(f"needs commit {RELEASE} in git's history")
    with tarfile.open(folder / "src.tar") as source:
        source.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}
