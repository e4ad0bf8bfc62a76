"""Starts `partywall vllm` on the CPU. PARTYWALL_TEST_VLLM is the bin folder of vLLM's environment."""

import os
import re
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.engines import Engine
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def program(name):
    return Path(os.environ["PARTYWALL_TEST_VLLM"]) / name


def environment(**more):
    # The wheel for GPUs finds no device here unless it is told which.
    return {**os.environ, **ON_LOOPBACK, "VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": str(ROOT), **more}


def command(folder, model, *flags, blocks, options=()):
    """`model` is an entry of the config's `models`, and `flags` go to vLLM."""
    (folder / "partywall.yaml").write_text(yaml.safe_dump({"models": [model]}))
    small = ["--kv-cache-memory-bytes", str(2**28), "--num-gpu-blocks-override", str(blocks + 1)]
    launcher = [program("partywall"), "vllm", "--config", folder / "partywall.yaml", *options]
    return [*launcher, "--", *small, "--enforce-eager", *flags]


class Replica(Engine):
    def __init__(self, folder, model, *flags, blocks, **env):
        super().__init__("vllm", command(folder, model, *flags, blocks=blocks), folder, environment(**env))
        self.model, self._env = model, environment(**env)

    @property
    def output(self):
        return self._log.read_text()

    def restart(self):
        self.__exit__()
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self.process.args, stdout=log, stderr=log, env=self._env)
        self.__enter__()

    def complete(self, salt, prompt, **fields):
        body = {"prompt": prompt, "cache_salt": salt, "max_tokens": 1, "temperature": 0, **fields}
        reply = httpx.post(f"{self.url}/v1/completions", json=body, timeout=600, trust_env=False)
        return reply.raise_for_status().json()

    def status(self):
        return self.complete(None, [0], vllm_xargs={"partywall": "status"})["kv_transfer_params"]["partywall"]

    def gateway(self, folder, more=None, **env):
        """`more` has settings of the model that only the gateway gets."""
        model = self.model | (more or {})
        model["upstream"] = model.get("upstream", {}) | {"kind": "vllm", "urls": [self.url]}
        return Server(folder, {"models": [model]}, env)


def cached(reply):
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def kept_promises(gateway):
    return re.findall(r"P\d", re.search(r"^  keeps .*", gateway.output, re.MULTILINE)[0])
