"""What the README's first screen promises."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.server import Server

ROOT = Path(__file__).parents[2]


def test_the_example_config_serves_and_the_readme_shows_real_output(tmp_path):
    (tmp_path / "support-prompt.txt").write_bytes((ROOT / "examples/support-prompt.txt").read_bytes())
    with Server(tmp_path, yaml.safe_load((ROOT / "examples/partywall.yaml").read_text())) as server:
        example = [sys.executable, ROOT / "examples/two_tenants.py", *server.keys.values(), server.url]
        shown = subprocess.check_output(example, text=True)
        curl = re.search(r"^  (curl .*?')\n\n", server.output, re.MULTILINE | re.DOTALL)[1]
        assert '"chat.completion"' in subprocess.check_output(curl, shell=True, text=True)
        assert f"partywall key add --data-dir {server.data_dir} --admin" in server.output
        assert len(server.openai().models.list().data) == 3
    first, again, other = map(int, re.findall(r"(\d+) of", shown))
    assert 0 < first == other < again
    assert shown in (ROOT / "README.md").read_text()
