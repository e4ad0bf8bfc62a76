import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import ClientDisconnect

from partywall.api import shape
from partywall.api.shares import SHARE_THREADS, WORKER_THREADS, Holding, Share


async def test_one_tenant_cannot_take_every_thread_even_by_hanging_up():
    greedy, go_on, started = Share(), threading.Event(), []

    def work():
        started.append(True)
        go_on.wait(30)

    try:
        for _ in range(2 * WORKER_THREADS):
            request = asyncio.create_task(greedy.in_thread(work))
            await asyncio.sleep(0)
            request.cancel()
            await asyncio.wait([request])
        assert await asyncio.wait_for(Share().in_thread(lambda: "served"), 10) == "served"
    finally:
        go_on.set()
    assert await greedy.in_thread(lambda: "again") == "again"
    assert len(started) <= SHARE_THREADS


def test_work_that_outlives_its_request_stops_and_holds_nothing():
    holding = Holding(Share())
    holding.add(100)
    holding.release()
    with pytest.raises(ClientDisconnect):
        holding.add(100)
    assert holding.share.held == 0


_TEXT = st.text('\\"[{:,aé')
_JSON = st.recursive(_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner))


def nodes(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(nodes, value.values()))
    return 1 + sum(map(nodes, value)) if isinstance(value, list) else 0


@given(_JSON, st.integers(1, 9))
def test_punctuation_in_strings_is_not_counted(value, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape, "_STEP", step)
        marks = b"".join(shape._punctuation(json.dumps(value).encode()))
    assert len(marks.replace(b",", b"")) == nodes(value)
