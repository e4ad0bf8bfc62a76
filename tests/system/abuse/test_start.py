"""A start that fails says why in one line."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.support.server import partywall, wait_for


@pytest.fixture
def configure(tmp_path, tiny_checkpoint):
    def write(model=None, **settings):
        file, models = tmp_path / "config.yaml", [{"source": str(tiny_checkpoint), **(model or {})}]
        file.write_text(
            yaml.safe_dump({"port": 0, "admin_port": 0, "data_dir": "d", "models": models, **settings})
        )
        return file

    return write


def complaint(file, **env):
    done = partywall("serve", "--config", file, check=False, env=env)
    assert done.returncode == 2
    return the_only_line(done.stdout + done.stderr)


def the_only_line(output):
    """Beside those that tell of each step."""
    (line,) = [line for line in output.splitlines() if '"level":"info"' not in line]
    return line


@pytest.mark.parametrize(("key", "flag"), [("port", "--port"), ("admin_port", "--admin-port")])
def test_a_port_in_use(configure, key, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = complaint(configure(**{key: port}))
    assert f":{port}" in line
    assert line.endswith(f"choose another with {flag}")


def test_a_model_that_will_not_download(configure):
    line = complaint(configure({"source": "partywall/no-such-model"}), HF_HUB_OFFLINE="1")
    assert "can't download partywall/no-such-model" in line
    assert "check the name" in line


def test_too_little_memory(configure):
    assert "lower kv_cache_tokens" in complaint(configure({"kv_cache_tokens": 10**12}))


def test_while_a_model_loads_the_server_says_so_lives_and_can_be_interrupted(configure, tmp_path):
    (model := tmp_path / "model").mkdir()
    os.mkfifo(model / "config.json")  # reading it lasts as long as we like

    def reading():
        with suppress(OSError):
            return os.open(model / "config.json", os.O_WRONLY | os.O_NONBLOCK)

    command = [sys.executable, "-m", "partywall", "serve", "--config", configure({"source": str(model)})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            pipe = wait_for(reading, 120)
            opening, loading = (json.loads(process.stdout.readline()) for _ in range(2))
            assert (opening["event"], loading["event"]) == ("opening the store", f"loading {model}")
            process.send_signal(signal.SIGHUP)
            with httpx.Client(base_url=f"http://127.0.0.1:{opening['port']}") as client:
                statuses = [client.get(path).status_code for path in ("/livez", "/readyz", "/v1/models")]
            assert statuses == [200, 503, 503]
            process.send_signal(signal.SIGINT)
            os.close(pipe)
            line = the_only_line(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert (process.returncode, line.partition(".")[0]) == (130, "Stopped before it was ready")


_INTERRUPTED_IMPORT = """
import runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
sys.addaudithook(interrupt)
runpy.run_module("partywall", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "yaml", "uvicorn"])
def test_an_interrupt_during_imports(configure, module):
    script = _INTERRUPTED_IMPORT.format(module=module)
    command = [sys.executable, "-c", script, "serve", "--config", configure({"source": "./missing"})]
    done = subprocess.run(command, capture_output=True, text=True)
    said = "" if module == "typer" else "Stopped before it was ready"
    assert (done.returncode, done.stderr.partition(".")[0]) == (130, said)
