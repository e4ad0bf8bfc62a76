"""The workloads of a language model. Each returns one figure."""

import asyncio
from random import Random
from statistics import median

from benchmarks.client import Client, Request

# Common word pieces. Half a character in a prompt invites a reply that isn't UTF-8, which llama.cpp refuses.
TOKEN_IDS = range(500, 3300)
SAAS_TENANTS = 16
FLOOD_REQUESTS = 24
PROBES = 5


def random_tokens(random: Random, count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


# The same in every run, because a server's config file declares it.
COMMON_PREFIX = random_tokens(Random("common prefix"), 1024)


async def warm_up(client: Client, random: Random) -> None:
    """Takes the server once through a batch, a long prompt and a lone stream."""
    await client.complete_all([Request(random_tokens(random, 16), 8) for _ in range(16)], at_once=16)
    await client.complete(Request(random_tokens(random, 512), 16))


async def decode(client: Client, random: Random) -> float:
    return 128 / await client.complete(Request(random_tokens(random, 16), 128))


async def batch(client: Client, random: Random) -> float:
    requests = [Request(random_tokens(random, 16), 64) for _ in range(16)]
    return 16 * 64 / await client.complete_all(requests, at_once=16)


async def prefill(client: Client, random: Random) -> float:
    return 1024 / await client.complete(Request(random_tokens(random, 1024), 1))


async def saas(client: Client, random: Random) -> float:
    """Each tenant sends two requests that begin with the common prefix."""

    def request(tenant: int, warm: bool) -> Request:
        prompt = COMMON_PREFIX + random_tokens(random, 48)
        return Request(prompt, 32, tenant, reusable_tokens=len(COMMON_PREFIX) if warm else 0)

    isolation = client.target.isolation
    if isolation == "shared":
        await client.complete(request(0, warm=True))
    # Every first request goes before any second, so a salted cache gets all the hits that it can.
    first = [request(tenant, warm=isolation != "salts") for tenant in range(SAAS_TENANTS)]
    second = [request(tenant, warm=True) for tenant in range(SAAS_TENANTS)]
    return 2 * SAAS_TENANTS / await client.complete_all(first + second, at_once=8)


async def fairness(client: Client, random: Random, output_tokens: int) -> float:
    """How many times as long one tenant's request takes while another keeps the server full."""
    flood_is_running = asyncio.Event()
    probing = True

    async def send(tenant: int) -> float:
        return await client.complete(Request(random_tokens(random, 128), output_tokens, tenant))

    async def flood() -> None:
        while probing:
            await send(tenant=0)
            flood_is_running.set()

    alone = median([await send(tenant=1) for _ in range(PROBES)])
    crowded = []
    async with asyncio.TaskGroup() as flooders:
        for _ in range(FLOOD_REQUESTS):
            flooders.create_task(flood())
        await flood_is_running.wait()
        for _ in range(PROBES):
            # Or every probe would arrive just as one of the server's steps begins.
            await asyncio.sleep(random.uniform(0, alone))
            crowded.append(await send(tenant=1))
        probing = False
    return median(crowded) / alone
