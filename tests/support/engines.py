"""Runs real engines for tests."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from partywall.checkpoint.hub import find_checkpoint
from tests.support.gguf_file import write_gguf
from tests.support.server import CHAT_MODEL, wait_for

ISOLATING = ("--cache-ram", "0", "--no-kv-unified", "-sps", "0", "--no-slots")


class Engine:
    def __init__(self, kind, command, folder, env=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.kind, self.url = kind, f"http://127.0.0.1:{port}"
        self._log = Path(folder) / f"{kind}-{port}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
            )

    def __enter__(self):
        try:
            wait_for(self._healthy, 600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _healthy(self):
        assert self.process.poll() is None, self._log.read_text()[-4000:]
        try:
            return _http.get(f"{self.url}/health").status_code == 200
        except httpx.TransportError:
            return False


_http = httpx.Client()


def llama_server():
    command = shutil.which("llama-server")
    if command is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("llama-server is not on PATH")
    return command


def chat_gguf(folder, layers=None):
    llama_server()
    path = folder / "chat.gguf"
    write_gguf(find_checkpoint(CHAT_MODEL).folder, path.with_stem("f16"), layers)
    # A packaged build runs this three times as fast.
    subprocess.run(["llama-quantize", path.with_stem("f16"), path, "Q8_0"], check=True, capture_output=True)
    path.with_stem("f16").unlink()
    return path


def llama_cpp(gguf, folder, *flags):
    settings = ["-m", gguf, "--alias", "chat", "-np", 2, "-c", 4096, "-t", 1, "--offline", "--no-warmup"]
    return Engine("llama.cpp", [llama_server(), *settings, *flags], folder)


def vllm(checkpoint, folder, *flags):
    binaries = os.environ.get("PARTYWALL_TEST_VLLM")
    if not binaries:
        pytest.fail("set PARTYWALL_TEST_VLLM to the bin folder of an environment that has vLLM")
    settings = ["--served-model-name", "chat", "--dtype", "float32", "--enforce-eager"]
    env = {
        "PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }
    return Engine("vllm", [Path(binaries) / "vllm", "serve", checkpoint, *settings, *flags], folder, env)


def audit(url, key_a, key_b, *options):
    command = [sys.executable, "-m", "partywall", "audit", url, "--key-a", key_a, "--key-b", key_b, "--json"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["verdict"]
