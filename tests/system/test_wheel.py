import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    files = {
        path.relative_to(ROOT / "src").as_posix()
        for path in (ROOT / "src/partywall").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "partywall/http/admin/console/templates/base.html" in files
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
