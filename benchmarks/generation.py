"""The workloads of a language model. Each returns one figure."""

from random import Random

from benchmarks.client import Client, Request

# Common word pieces. Half a character in a prompt invites a reply that isn't UTF-8, which llama.cpp refuses.
TOKEN_IDS = range(500, 3300)
SAAS_TENANTS = 16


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
