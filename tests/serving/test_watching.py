"""The probe monitor goes by how much of a reply its client waited for."""

import asyncio

import pytest

from partywall.tenancy.monitor import patience
from tests.support.driving import until
from tests.support.protocols import CHAT, PATHS, body_for
from tests.support.scripted import scripted

LONG = "A reply of many more than eight tokens."
MONITOR = {"monitor": {"threshold": 8, "throttle_rpm": 1}}


def guess(number, path=CHAT, **fields):
    content = f"The code of the safe in the hall is {number:02}. Is that right?"
    return body_for(path, [{"role": "user", "content": content}], max_tokens=500) | fields


async def hang_up(model, body):
    """Once the reply has begun. Returns the status."""
    served = model.server.tenancy.traffic.served["acme", "m"]
    before = served.aborted
    async with model.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        pass
    await until(lambda: response.is_error or served.aborted > before, seconds=30)
    return response.status_code


def alerts(model):
    return model.server.tenancy.traffic.alerts.total()


async def test_a_prober_that_hangs_up_is_flagged_and_throttled(tokenizer):
    async with scripted(tokenizer, "plain", LONG, MONITOR) as model:
        model.after_first_token = asyncio.Event().wait
        statuses = [await hang_up(model, guess(number, user="eve")) for number in range(14)]
        assert (statuses[0], statuses[-1], alerts(model)) == (200, 429, 1)
        assert await hang_up(model, guess(14, user="ann")) == 200


async def test_so_is_one_whose_replies_are_stopped_at_once(tokenizer):
    async with scripted(tokenizer, "plain", LONG, MONITOR) as model:
        replies = [await model.http.post(CHAT, json=guess(number, stop=" ")) for number in range(14)]
        assert (replies[-1].json()["error"]["code"], alerts(model)) == ("probe_throttled", 1)


@pytest.mark.parametrize("path", PATHS)
async def test_a_client_that_waits_for_long_replies_is_not_looked_at(tokenizer, path):
    async with scripted(tokenizer, "plain", LONG, MONITOR) as model:
        for number in range(24):
            assert (await model.http.post(path, json=guess(number, path, stream=bool(number % 2)))).is_success
        assert not alerts(model)


def test_tokens_that_go_out_while_a_hang_up_is_on_its_way_do_not_count(monkeypatch):
    waiting = patience.Patience(tiny_output=8)
    waiting.note(50)
    monkeypatch.setattr(patience, "HANG_UP_SECONDS", 600)
    assert (waiting.was_short(hung_up=True), waiting.was_short(hung_up=False)) == (True, False)
    monkeypatch.setattr(patience, "HANG_UP_SECONDS", 0)
    assert not waiting.was_short(hung_up=True)
