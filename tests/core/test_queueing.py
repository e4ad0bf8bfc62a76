"""Who gets the next seat."""

import asyncio

import pytest

from partywall.core.queueing import FairQueue, seats_for


class Hall:
    """Its seats are equal for one party, as a provider's are."""

    def __init__(self, seats):
        self.seats, self.seated, self.tasks = seats, [], []
        self.queue = FairQueue(self.seated.remove)

    def take(self, party):
        if len(self.seated) >= self.seats:
            return None
        self.seated.append(party)
        return party

    async def ask(self, party, count=1, tokens=1, weight=1):
        for _ in range(count):
            asking = self.queue.acquire(party, lambda: self.take(party), tokens=tokens, weight=weight)
            self.tasks.append(asyncio.create_task(asking))
        await asyncio.sleep(0)

    def next_after(self, party):
        self.queue.release(party)
        return self.seated[-1]


@pytest.fixture
async def hall():
    hall = Hall(4)
    yield hall
    for task in hall.tasks:
        task.cancel()
    await asyncio.gather(*hall.tasks, return_exceptions=True)


async def test_a_party_that_holds_nothing_gets_the_next_seat(hall):
    await hall.ask("acme", 2)
    await hall.ask("globex", 9)
    await hall.ask("acme", 9)
    await hall.ask("initech", 2, tokens=10**6)
    assert hall.next_after("globex") == "initech"
    assert hall.next_after("initech") == "initech"  # though it has been served most


async def test_parties_that_hold_some_are_served_by_weight(hall):
    await hall.ask("acme", 2)
    await hall.ask("globex", 2)
    await hall.ask("acme", 20, weight=4)
    await hall.ask("globex", 20)
    turns = []
    for _ in range(20):
        turns.append(hall.next_after(max(hall.seated, key=hall.seated.count)))
    assert turns.count("acme") > turns.count("globex") > 0


async def test_a_request_that_is_cancelled_as_it_is_seated_holds_nothing(hall):
    await hall.ask("acme", 4)
    await hall.ask("globex")
    hall.queue.release("acme")
    hall.tasks[-1].cancel()
    await asyncio.gather(hall.tasks[-1], return_exceptions=True)
    assert [hall.queue.held_by(party) for party in ("acme", "globex")] == [3, 0]


def test_an_eighth_of_the_seats_and_at_most_eight_are_kept_for_those_who_hold_none():
    assert [seats_for(1, seats) for seats in (1, 7, 8, 32, 256)] == [1, 7, 7, 28, 248]
    assert seats_for(0, 256) == 256
