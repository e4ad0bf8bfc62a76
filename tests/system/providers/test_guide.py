"""The guide's own lines, with a stand-in in OpenAI's place."""

import re
import subprocess
from pathlib import Path

import yaml

from tests.support.provider import KEY, Provider, marker_of
from tests.support.server import Server
from tests.system.providers.shapes import chat

GUIDE = Path(__file__).parents[3] / "docs/guides/provider.md"


def test_ten_lines_give_two_isolated_customers(tmp_path):
    *setup, serve = re.search(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1].splitlines()
    assert (serve, len(setup) < 10) == ("partywall serve --config partywall.yaml", True)
    with Provider().running() as provider:
        script = "\n".join(setup).replace("https://api.openai.com/v1", provider.url)
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
        config = yaml.safe_load((tmp_path / "partywall.yaml").read_text())
        assert config["models"][0]["provider"]["url"] == provider.url
        with Server(tmp_path, config, {"OPENAI_API_KEY": KEY}) as server:
            curl = re.search(r"^  (curl .*?')\n\n", server.output, re.MULTILINE | re.DOTALL)[1]
            assert '"content":"ok"' in subprocess.check_output(curl, shell=True, text=True)
            chat(server, "chat", tenant="globex")
        assert len({"", *map(marker_of, provider.requests[-2:])}) == 3
