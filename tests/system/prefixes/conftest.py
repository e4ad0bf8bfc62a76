import shutil
from contextlib import closing

import pytest

from tests.support.families import TEMPLATES, TIME, WEATHER
from tests.support.operated import Operated, Relay
from tests.support.provider import KEY, Provider
from tests.system.prefixes.calls import DATED, IN_FILE, ROOM


@pytest.fixture(scope="package")
def checkpoint(tiny_checkpoint, tmp_path_factory):
    """One token for each byte, with a template that shows tools."""
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("prefixes") / "tiny")
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('embeddings": 512', 'embeddings": 1024'))
    return folder


@pytest.fixture(scope="package")
def provider():
    with Provider().running() as stand_in:
        yield stand_in


@pytest.fixture(scope="package")
def running(tmp_path_factory, checkpoint, provider):
    hosted = {"api": "openai", "url": provider.url, "model": "plain", "api_key_env": "PROVIDER_KEY"}
    tiny = {"source": str(checkpoint), "kv_cache_tokens": 8192}
    declared = [
        {"text": DATED, "role": "system"},
        {"text": IN_FILE, "role": "system", "tools": [WEATHER, TIME], "audience": ["acme"]},
    ]
    with closing(Relay()) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROVIDER_KEY", KEY)
        models = [
            {
                "name": "m",
                **tiny,
                "max_model_len": 512,
                "pinned_tokens": ROOM,
                "shared_prefixes": [{"text": IN_FILE}],
            },
            {"name": "declared", **tiny, "shared_prefixes": [*declared, {"text": "Short."}]},
            {
                "name": "hosted",
                "max_model_len": 2000,
                "provider": hosted,
                "pinned_tokens": 1000,
                "shared_prefixes": declared,
            },
            {**relay.model, "pinned_tokens": 64},
        ]
        with Operated(tmp_path_factory.mktemp("running"), {"models": models}) as server:
            yield server


@pytest.fixture
def server(running):
    yield running
    for prefix in running.store.prefixes():
        assert running.admin.delete(f"/admin/prefixes/{prefix.name}").json()["confirmed"]
