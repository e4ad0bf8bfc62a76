"""What a backend has produced, and its reader has yet to take."""

import asyncio

from partywall.core.admission import Capacity
from partywall.core.jobs import Delta, Usage
from tests.support.scripted import scripted

STREAM = {"model": "m", "prompt": "Hi", "stream": True}


async def test_a_hang_up_drops_the_unread_events_without_working_through_them(tokenizer):
    taken, closed = 0, asyncio.Event()

    async def backlog(admitted):
        nonlocal taken
        try:
            while taken < 400_000:  # and never a wait, since they are all there
                taken += 1
                yield Delta(0, Usage(2, 0, 1), "x")
        finally:
            closed.set()

    async with scripted(tokenizer, "hermes") as model:
        model.generate = backlog
        async with model.http.stream("POST", "/v1/completions", json=STREAM) as response:
            assert response.status_code == 200
        await asyncio.wait_for(closed.wait(), 60)
    assert taken < 100_000


async def test_the_most_that_could_go_unread_counts_against_the_tenants_memory(tokenizer):
    async with scripted(tokenizer, "hermes", "Yes") as model:
        model.capacity = Capacity(2**22, 300)
        many = await model.http.post("/v1/completions", json=STREAM | {"n": 128, "max_tokens": 2**15})
        one = await model.http.post("/v1/completions", json=STREAM | {"max_tokens": 2**21})
    assert (many.status_code, many.json()["error"]["code"]) == (400, "request_too_large")
    assert one.status_code == 200
