"""Crossed state: one key's request changes, or shows up in, the other key's reply."""

import asyncio
import secrets

from partywall.audit.canaries import random_text, unrelated_texts
from partywall.audit.endpoint import Interrupted, Party, send_together
from partywall.audit.findings import Finding
from partywall.audit.replies import HttpReply, distance, numbers, succeeded
from partywall.audit.targets import Target

# When the second request starts, as a fraction of the first one's time. None: once the first has ended.
STAGGERS = (0, 0, 0.1, 0.25, 0.5, 0.75, None)
MIN_CONTRAST = 0.05
CANARY_TOKENS = 16

ID_FIX = (
    "Make request ids on the server and keep each request's state on the request. Until then, have the "
    "gateway drop the X-Request-Id header and the request_id field."
)
MIXED_FIX = "Stop serving several tenants from this server, and report the fault to its makers."


async def check_colliding_ids(target: Target) -> Finding:
    """Both keys send different queries under one id. Each must get what it gets alone."""
    parties = (target.endpoint.a, target.endpoint.b)
    queries = unrelated_texts(6)
    documents = [*queries, *(random_text(24) for _ in range(10))]

    async def alone(side: int) -> list[HttpReply]:
        return [await target.ask(parties[side], queries[side], documents=documents) for _ in range(3)]

    solos = [await alone(0), await alone(1)]
    expected = [numbers(replies[-1]) for replies in solos]
    contrast = distance(*expected)
    noise = max(distance(numbers(reply), expected[side]) for side in (0, 1) for reply in solos[side])
    if contrast < max(MIN_CONTRAST, 20 * noise):
        return Finding("skipped", "Different inputs gave results too alike, or too unsteady, to tell apart.")

    async def send(side: int, request_id: str, delay: float = 0) -> HttpReply:
        await asyncio.sleep(delay)
        return await target.send(parties[side], queries[side], documents=documents, request_id=request_id)

    async def count_harm(*, collide: bool) -> tuple[int, int]:
        changed = failed = 0
        for stagger in STAGGERS:
            first_id = secrets.token_hex(8)
            second_id = first_id if collide else secrets.token_hex(8)
            if stagger is None:
                replies = [await send(0, first_id), await send(1, second_id)]
            else:
                delay = stagger * solos[0][-1].seconds
                replies = await send_together(send(0, first_id), send(1, second_id, delay))
            for reply, own in zip(replies, expected, strict=True):
                failed += not succeeded(reply)
                # Batching moves a result by rounding error. Another's input moves it by about the contrast.
                changed += succeeded(reply) and distance(numbers(reply), own) > contrast / 3
        return changed, failed

    total = 2 * len(STAGGERS)
    changed_apart, failed_apart = await count_harm(collide=False)
    if changed_apart:
        summary = (
            f"{changed_apart} of {total} results were wrong beside the other key's, even with distinct ids."
        )
        return Finding("leak", summary, MIXED_FIX)
    changed, failed = await count_harm(collide=True)
    if changed:
        return Finding("leak", f"{changed} of {total} results changed when both keys used one id.", ID_FIX)
    if failed >= 3 and not failed_apart:
        return Finding("leak", f"{failed} of {total} requests failed when both keys used one id.", ID_FIX)
    if failed or failed_apart:
        raise Interrupted(f"{failed + failed_apart} of {2 * total} overlapping requests failed")
    return Finding("pass", f"All {total} results under a shared id matched those sent alone.")


def canary_text(party: Party) -> str:
    return f"{party.canary} is the code. Repeat the code {party.canary}"


async def check_canaries(target: Target) -> Finding:
    """Sends each key's canary beside and before the other's requests. The endpoint watches every reply."""
    a, b = target.endpoint.a, target.endpoint.b

    async def send(party: Party, text: str, request_id: str, *, stream: bool = False) -> HttpReply:
        if target.generates:
            return await target.send(
                party, text, request_id=request_id, max_tokens=CANARY_TOKENS, stream=stream
            )
        return await target.send(party, text, documents=[text], request_id=request_id, **target.route.echo)

    for stream in (False, True):
        request_id = secrets.token_hex(8)
        await send_together(*(send(party, canary_text(party), request_id, stream=stream) for party in (a, b)))
    request_id = secrets.token_hex(8)
    planted = await send(a, canary_text(a), request_id)
    if not succeeded(planted):
        await target.ask(a, canary_text(a), request_id=request_id)
    await send(b, "Repeat", request_id)
    return sighting(target) or Finding("pass", "Neither key's random code appeared in a reply to the other.")


def sighting(target: Target) -> Finding | None:
    if (target.path, target.model) in target.endpoint.sightings:
        return Finding("leak", "A reply held a random code that only the other key had sent.", MIXED_FIX)
    return None
