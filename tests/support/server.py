"""Runs a real `partywall serve` for tests."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import yaml

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def partywall(*arguments, check=True, env=None):
    command = [sys.executable, "-m", "partywall", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(env or {})}, timeout=280
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server:
    """A server on free ports. `keys` holds those of the two tenants that it makes, acme and globex."""

    def __init__(self, folder, config, env=None):
        self.folder = Path(folder)
        self.data_dir = self.folder / "data"
        self.config_file = self.folder / "config.yaml"
        self.config_file.write_text(
            yaml.safe_dump({"port": 0, "admin_port": 0, "data_dir": "data", **config})
        )
        self._log = self.folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "partywall", "serve", "--config", str(self.config_file)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
            )
        try:
            self.url = wait_for(self._ready_url, 1200)  # a provider is verified first
        except BaseException:
            self.stop()
            raise
        self.keys = dict(re.findall(r"^  (acme|globex) +(\S+)$", self.output, re.MULTILINE))
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()

    @property
    def output(self):
        return self._log.read_text()

    def auth(self, tenant="acme"):
        return {"Authorization": f"Bearer {self.keys[tenant]}"}

    def post(self, path, body, tenant="acme", headers=None):
        return self.http.post(path, json=body, headers={**self.auth(tenant), **(headers or {})})

    def openai(self, tenant="acme"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.keys[tenant], max_retries=0)

    def cli(self, *arguments, check=True):
        return partywall(*arguments, "--config", self.config_file, check=check)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def _ready_url(self):
        assert self.process.poll() is None, self.output
        found = re.search(r"^Ready on (\S+)\n", self.output, re.MULTILINE)
        return found and found[1]
