import pytest

from partywall.checkpoint.hub import find_checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Capacity
from partywall.tenancy.store import Store
from partywall.text.tokenizer import Tokenizer
from partywall.upstream import slots, supervisor
from partywall.upstream.assembly import open_upstream
from tests.support.driving import CHAT_MODEL
from tests.support.stand_in import EOS, StandIn


@pytest.fixture(scope="session")
def chat_tokenizer():
    return Tokenizer(find_checkpoint(CHAT_MODEL, weights=False))


@pytest.fixture
def alerts():
    return []


@pytest.fixture
async def engine(chat_tokenizer):
    """Starts stand-ins."""
    started = []

    async def start(kind, *faults, **settings):
        started.append(await StandIn(kind, chat_tokenizer, *faults, **settings).start())
        return started[-1]

    yield start
    for stand_in in started:
        await stand_in.stop()


@pytest.fixture
async def gateway(engine, chat_tokenizer, alerts, tmp_path, monkeypatch):
    """Starts backends, all on one store, in front of anything that has a `kind` and a `url`."""
    monkeypatch.setattr(supervisor, "RENEW_INTERVAL", 0.05)
    monkeypatch.setattr(slots, "SETTLE_TIME", 1.5)
    store = Store.open(tmp_path / "data")
    backends = []

    async def start(*replicas, task="generate", tokenizer=chat_tokenizer, limits=(4096, 49152), **upstream):
        model = {"max_queue": upstream.pop("max_queue", None), "name": "chat", "source": CHAT_MODEL}
        upstream = {
            "kind": replicas[0].kind,
            "urls": [r.url for r in replicas],
            "health_interval": 0.05,
        } | upstream
        backend = open_upstream(
            ModelConfig(**model, upstream=upstream),
            task=task,
            tokenizer=tokenizer,
            capacity=Capacity(*limits),
            eos_ids=frozenset({EOS}),
            store=store,
            alert=lambda kind, message: alerts.append((kind, message)),
        )
        backends.append(backend)
        await backend.start()
        return backend

    yield start
    for backend in backends:
        await backend.close()
    store.close()
