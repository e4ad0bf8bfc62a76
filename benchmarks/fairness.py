"""How much longer a quiet tenant's request takes beside busy neighbours than alone."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from statistics import median
from typing import Any

from benchmarks.client import Client, Request
from benchmarks.generation import random_tokens
from benchmarks.targets import BenchmarkError

QUIET_TENANT = 0
PROMPT_TOKENS = 128
FLOOD_REQUESTS = 24
PROBES = 7
# For a while after two tenants had work, partywall takes shorter steps, which slow even a lone request.
REST_SECONDS = 12


@dataclass(frozen=True)
class Quiet:
    """What the quiet tenant sends."""

    output_tokens: int
    probes: int = PROBES  # requests for each way of sending
    patience: float | None = None  # the seconds after which one counts as starved


@dataclass(frozen=True)
class Latencies:
    """The quiet tenant's, in seconds.

    A request waits for the step in progress, so the moment at which it is sent decides up to a step of
    its latency. One sent straight after a reply always meets the same moment of a step; one sent after a
    random pause meets any. Callers do both.
    """

    alone: list[float]
    back_to_back: list[float]
    after_a_pause: list[float]

    def over_alone(self, seconds: float) -> float:
        return seconds / median(self.alone)

    @property
    def slowdown(self) -> float:
        """For whichever way of sending fares worse."""
        return self.over_alone(max(median(self.back_to_back), median(self.after_a_pause)))


async def alone(client: Client, random: Random, quiet: Quiet) -> list[float]:
    await send(client, random, quiet)  # not counted: a cold server would flatter the ratio
    return [await send(client, random, quiet) for _ in range(quiet.probes)]


async def crowded(client: Client, random: Random, quiet: Quiet, baseline: list[float]) -> Latencies:
    """For while the neighbours are busy. `baseline` is what `alone` gave."""
    after_a_pause = []
    for _ in range(quiet.probes):
        await asyncio.sleep(random.uniform(0, median(baseline)))
        after_a_pause.append(await send(client, random, quiet))
    back_to_back = [await send(client, random, quiet) for _ in range(quiet.probes)]
    return Latencies(baseline, back_to_back, after_a_pause)


async def send(client: Client, random: Random, quiet: Quiet) -> float:
    request = Request(random_tokens(random, PROMPT_TOKENS), quiet.output_tokens, QUIET_TENANT)
    try:
        return await asyncio.wait_for(client.complete(request), quiet.patience)
    except TimeoutError:
        raise BenchmarkError(f"{client.target.name} gave no reply in {quiet.patience:g} s") from None


@asynccontextmanager
async def in_background(senders: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """At the end the senders hang up. One that fails ends the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(sender) for sender in senders]
        yield
        for task in tasks:
            task.cancel()


async def flooded(client: Client, random: Random, output_tokens: int) -> float:
    """The slowdown while one neighbour keeps the server full of requests like the quiet tenant's."""
    is_running = asyncio.Event()

    async def send_for_ever() -> None:
        while True:
            await client.complete(Request(random_tokens(random, PROMPT_TOKENS), output_tokens, tenant=1))
            is_running.set()

    quiet = Quiet(output_tokens)
    await asyncio.sleep(REST_SECONDS)
    baseline = await alone(client, random, quiet)
    async with in_background(send_for_ever() for _ in range(FLOOD_REQUESTS)):
        await is_running.wait()
        return (await crowded(client, random, quiet, baseline)).slowdown
