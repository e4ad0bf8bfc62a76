import os

import pytest

from tests.support.operated import Operated
from tests.support.server import Server
from tests.system.abuse.wires import MOST_WAITING, SECONDS

_SHORTER_LIMITS = f"""
from partywall.http.transport import body, connections
connections.HEAD_SECONDS = connections.STALL_SECONDS = body.BODY_SECONDS = {SECONDS}
connections.MAX_WAITING = {MOST_WAITING}
"""


@pytest.fixture(scope="package")
def models(tiny_checkpoint):
    return [
        {"name": "tiny", "source": str(tiny_checkpoint), "kv_cache_tokens": 8192},
        {"name": "embed", "source": "sentence-transformers/all-MiniLM-L6-v2"},
    ]


@pytest.fixture(scope="package")
def server(tmp_path_factory, models):
    """With the limits that it ships with."""
    with Operated(tmp_path_factory.mktemp("abuse"), {"models": models, "threads": 1}) as server:
        yield server


@pytest.fixture(scope="package")
def impatient(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("impatient")
    (folder / "sitecustomize.py").write_text(_SHORTER_LIMITS)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Server(folder, {"models": models[:1], "threads": 1}, {"PYTHONPATH": path}) as server:
        yield server
