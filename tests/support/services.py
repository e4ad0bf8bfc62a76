"""Real PostgreSQL and Valkey or Redis servers, on loopback, for as long as a test needs them."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
import valkey

from tests.support.server import wait_for


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(*names):
    """The first that is installed. Without one a developer's run skips the test, and CI fails it."""
    folders = [os.environ["PATH"], *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
    for name in names:
        if path := shutil.which(name, path=os.pathsep.join(folders)):
            return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' or '.join(names)}")


class PostgreSQL:
    def __init__(self):
        self._programs = Path(program("initdb")).resolve().parent
        self._port = free_port()
        # PostgreSQL refuses to run as root, and pytest's folders are closed to anyone else.
        self._folder = tempfile.mkdtemp(prefix="partywall-postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        assert (
            self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync").wait()
            == 0
        )
        self.start()

    def start(self):
        self._process = self._run("postgres", "-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F")
        wait_for(self._answers)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://test:hunter2@127.0.0.1:{self._port}/{database}"

    def _run(self, name, *arguments):
        command = [self._programs / name, "-D", self._folder, *arguments]
        return subprocess.Popen(command, user=self._user, cwd=self._folder, stdout=subprocess.DEVNULL)

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL has exited"
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class Valkey:
    def __init__(self, folder):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}/0"
        self.client = valkey.Valkey.from_url(self.url)
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        self._command = [program("valkey-server", "redis-server"), *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "Valkey has exited"
        try:
            return self.client.ping()
        except valkey.ConnectionError:
            return False


@pytest.fixture(scope="session")
def postgresql():
    server = PostgreSQL()
    yield server
    server.remove()


@pytest.fixture
def valkey_server(tmp_path):
    server = Valkey(tmp_path)
    yield server
    server.stop()
