"""A start that fails says why in one line."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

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
    (line,) = (done.stdout + done.stderr).splitlines()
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


def test_an_interrupt_while_a_model_loads(configure, tmp_path):
    (model := tmp_path / "model").mkdir()
    os.mkfifo(model / "config.json")  # reading it lasts as long as we like

    def reading():
        with suppress(OSError):
            return os.open(model / "config.json", os.O_WRONLY | os.O_NONBLOCK)

    command = [sys.executable, "-m", "partywall", "serve", "--config", configure({"source": str(model)})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            pipe = wait_for(reading, 120)
            process.send_signal(signal.SIGINT)
            os.close(pipe)
            (line,) = process.communicate(timeout=60)[0].splitlines()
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
