"""Weaker channels. They show when and how much another tenant is active, and so draw only warnings."""

import asyncio
import re
import time
from statistics import median

from partywall.audit.canaries import random_text, random_words
from partywall.audit.endpoint import AuditedServer, send_together
from partywall.audit.findings import Finding
from partywall.audit.replies import HttpReply, Json, dig, results, succeeded
from partywall.audit.sharing import Comparison, Reading
from partywall.audit.targets import Target

PLANTED_PROMPTS = 3
NEIGHBOUR_TRIALS = 3
NEIGHBOUR_LENGTHS = (5, 11, 20)

CACHE_METRIC = re.compile(r"^[\w:]*(?:cache_(?:hit|quer|usage|token)|cached_)[\w:]*[{ ]", re.MULTILINE)


async def check_eviction(target: Target, control: Comparison, tokens: int) -> Finding:
    """Key B fills the cache, key A sends `tokens` of its own, and key B looks for what it left."""
    a, b = target.endpoint.a, target.endpoint.b
    length = control.prompt_length
    midpoint = sum(map(median, control.seconds)) / 2

    def is_hit(reading: Reading) -> bool:
        return control.counts_as_hit(reading) if control.by_counts else reading.seconds < midpoint

    async def plant() -> list[list[str]]:
        prompts = [random_words(length) for _ in range(PLANTED_PROMPTS)]
        for prompt in prompts:
            await target.measure(b, prompt)
        return prompts

    async def mostly_kept(prompts: list[list[str]]) -> bool:
        return sum([is_hit(await target.measure(b, prompt)) for prompt in prompts]) > PLANTED_PROMPTS / 2

    prompts = await plant()
    start = time.monotonic()
    for _ in range(0, tokens, length):
        await target.measure(a, random_words(length))
    elapsed = time.monotonic() - start
    if await mostly_kept(prompts):
        return Finding("pass", f"Key B's prompts stayed cached while key A sent {tokens:,} tokens.")

    prompts = await plant()
    await asyncio.sleep(elapsed)
    if not await mostly_kept(prompts):
        return Finding("skipped", "Key B's prompts leave the cache in that time even when key A is idle.")
    return Finding(
        "warning",
        f"{tokens:,} tokens from key A pushed key B's prompts out of the cache; an equal wait did not.",
        "Reserve part of the cache for each tenant, as partywall's `eviction: reserved` does.",
    )


async def check_neighbours(target: Target) -> Finding:
    a, b = target.endpoint.a, target.endpoint.b
    text = random_text(12)
    options: Json = {"max_tokens": 6, "temperature": 0} if target.generates else {}
    if target.generates:
        detailed = options | target.route.logprobs
        if succeeded(await target.send(b, text, **detailed)):
            options = detailed
        elif (await target.send(b, text, **options)).status in (400, 422):
            return Finding("skipped", "The model refuses a temperature of 0, so its results vary anyway.")
    else:
        await target.ask(b, text)  # so that every compared request finds the cache in the same state

    alone = [_substance(await target.ask(b, text, **options)) for _ in range(2)]
    if alone[0] != alone[1]:
        return Finding("skipped", "Results vary even when key A is idle, so its part can't be told.")
    for _ in range(NEIGHBOUR_TRIALS):
        first, *rest = (target.ask(a, random_text(words), **options) for words in NEIGHBOUR_LENGTHS)
        replies = await send_together(first, target.ask(b, text, **options), *rest)
        if _substance(replies[1]) != alone[0]:
            return Finding(
                "warning",
                "Key B's result was steady alone, and changed when key A was active.",
                "Use batch-invariant kernels: partywall's own engine, or vLLM's VLLM_BATCH_INVARIANT=1.",
            )
    return Finding(
        "pass", f"Key B's result was identical in {NEIGHBOUR_TRIALS} trials beside key A's requests."
    )


def _substance(reply: HttpReply) -> list[object]:
    """The results without the members, such as ids, that always differ."""
    generated = ("text", "message", "logprobs", "content", "thinking")
    members = (*generated, "embedding", "data", "probs", "score", "relevance_score")
    return [dig(item, member) for item in results(reply) for member in members]


async def check_open_counters(endpoint: AuditedServer) -> Finding:
    metrics, slots = [await endpoint.request(None, path) for path in ("/metrics", "/slots")]
    exposed = []
    if metrics.status == 200 and CACHE_METRIC.search(metrics.text):
        exposed.append("/metrics")
    if slots.status == 200 and slots.find("data", 0, "id") is not None:
        exposed.append("/slots")
    if not exposed:
        return Finding("pass", "Neither /metrics nor /slots shows cache state without a key.")
    return Finding(
        "warning",
        f"Anyone can watch the cache at {' and '.join(exposed)}, with no key.",
        "Block the path at the proxy, or serve it on a port that tenants can't reach.",
    )
