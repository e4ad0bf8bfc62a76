"""A scope that was rotated stays rotated, whatever the system's clock does."""

import time

import pytest

from partywall.config.server import ServerConfig
from partywall.tenancy.service import Tenancy

HOUR = 3600


@pytest.fixture
def step(monkeypatch):
    """Sets the system's clock so many hours from the true time."""
    true_time = time.time
    return lambda hours: monkeypatch.setattr(time, "time", lambda: true_time() + hours * HOUR)


async def test_no_step_of_the_clock_brings_a_scope_back(any_store, step):
    async def started():
        server = Tenancy(ServerConfig(), any_store)
        await server.journal.start()
        return server

    def epoch(server):
        return server.directory.authenticate(key, None).epoch

    key = any_store.add_tenant("acme", rotate_every=HOUR)
    first = await started()
    step(5.5)
    assert epoch(first) == 5
    step(0)
    assert epoch(first) == 5
    await first.journal.close()
    assert epoch(await started()) == 5

    any_store.rotate_scope("acme")
    assert epoch(await started()) == 6
    any_store.set_tenant("acme", rotate_every=None)
    step(-100)
    assert epoch(await started()) == 6


def test_rotation_keeps_its_pace_after_the_clock_goes_back(store, step, monkeypatch):
    key = store.add_tenant("acme", rotate_every=HOUR)
    directory, elapsed = Tenancy(ServerConfig(), store).directory, time.monotonic
    step(1000.5)
    assert directory.authenticate(key, None).epoch == 1000
    step(1)
    monkeypatch.setattr(time, "monotonic", lambda: elapsed() + HOUR)
    assert directory.authenticate(key, None).epoch == 1001
