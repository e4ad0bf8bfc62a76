import anthropic
import pytest

from tests.support.provider import KEY, Provider
from tests.support.server import Server
from tests.system.providers.shapes import DECLARED, FOR_ACME


def hosted(name, provider, api, model="plain", prefixes=(), **settings):
    config = {"api": api, "url": provider.url, "model": model, "api_key_env": "PROVIDER_KEY", **settings}
    shared = {"shared_prefixes": prefixes} if prefixes else {}
    return {"name": name, "max_model_len": 8000, "provider": config, **shared}


@pytest.fixture(scope="package")
def stand_in():
    with Provider().running() as provider:
        yield provider


@pytest.fixture
def provider(stand_in, server):
    stand_in.answer()
    yield stand_in
    stand_in.go_on.set()


@pytest.fixture(scope="package")
def server(stand_in, tmp_path_factory):
    prefixes = [
        {"text": DECLARED, "role": "system"},
        {"text": FOR_ACME, "role": "system", "audience": ["acme"]},
    ]
    both = {"prefixes": prefixes, "accept_shared_grammar_cache": True}
    models = [
        hosted("openai", stand_in, "openai", **both),
        hosted("anthropic", stand_in, "anthropic", **both),
        hosted("careful", stand_in, "openai", read_timeout=1, explicit_breakpoints=True, prefixes=prefixes),
        hosted("queued", stand_in, "openai", concurrency=1),
        hosted("salted", stand_in, "openai", "salted,timed", isolation="cache_salt"),
        hosted("vectors", stand_in, "openai", "text-embedding", serve_inconclusive=True),
    ]
    with Server(tmp_path_factory.mktemp("hosted"), {"models": models}, {"PROVIDER_KEY": KEY}) as started:
        started.anthropic = anthropic.Anthropic(
            base_url=started.url, api_key=started.keys["acme"], max_retries=0
        )
        yield started


@pytest.fixture
def tenant(server):
    """A new one, whose limits, usage and pauses no other test touches."""

    def add(*limits):
        name = f"t{len(server.keys)}"
        server.keys[name] = server.cli("tenant", "add", name, *limits).stdout.strip()
        return name

    return add
