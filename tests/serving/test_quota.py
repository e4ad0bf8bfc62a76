import asyncio
import threading

import pytest

from partywall.core.errors import ClientDisconnect
from partywall.serving.quota import QUOTA_THREADS, WORKER_THREADS, Quota, Reservation


async def test_one_tenant_cannot_take_every_thread_even_by_hanging_up():
    greedy, go_on, started = Quota(), threading.Event(), []

    def work():
        started.append(True)
        go_on.wait(30)

    try:
        for _ in range(2 * WORKER_THREADS):
            request = asyncio.create_task(greedy.in_thread(work))
            await asyncio.sleep(0)
            request.cancel()
            await asyncio.wait([request])
        assert await asyncio.wait_for(Quota().in_thread(lambda: "served"), 10) == "served"
    finally:
        go_on.set()
    assert await greedy.in_thread(lambda: "again") == "again"
    assert len(started) <= QUOTA_THREADS


def test_work_that_outlives_its_request_stops_and_holds_nothing():
    reservation = Reservation(Quota())
    reservation.add(100)
    reservation.release()
    with pytest.raises(ClientDisconnect):
        reservation.add(100)
    assert reservation.quota.held == 0
