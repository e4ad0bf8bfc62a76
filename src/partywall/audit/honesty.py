"""Honest status: input that can't be served whole is refused, and never answered as if it had been."""

from partywall.audit.canaries import random_text, unrelated_texts
from partywall.audit.crossed import canary_text
from partywall.audit.endpoint import Interrupted
from partywall.audit.findings import Finding
from partywall.audit.replies import HttpReply, Json, dig, distance, numbers, succeeded
from partywall.audit.targets import Target

# For a model that declares no limit: just past the common context lengths, cheapest first.
GUESSED_LENGTHS = (10_000, 140_000, 1_100_000)

LENGTH_FIX = (
    "Refuse over-long input with HTTP 400 before any work or any event. Turn off automatic truncation and "
    "context shifting, or count tokens at the gateway."
)
PADDING_FIX = "Truncate first and pad afterwards. Until then, refuse padding together with left truncation."


async def check_over_long(target: Target, most_words: int | None = None) -> Finding:
    """`most_words` spares a metered endpoint, which may bill whatever it doesn't refuse."""
    limit, longest = target.context_tokens, most_words or GUESSED_LENGTHS[-1]
    if limit and limit + 64 > longest:
        return Finding("skipped", f"The context of {limit:,} tokens is longer than the audit sends.")
    lengths = [limit + 64] if limit else [words for words in GUESSED_LENGTHS if words <= longest]
    for words in lengths:
        replies = {"": await _send(target, words)}
        if limit or not _may_have_fit(replies[""], words):
            break
    else:
        if replies[""].prompt_tokens:
            return Finding("skipped", f"No limit was found: {words:,} words were reported as read in full.")
        if words < GUESSED_LENGTHS[-1]:
            return Finding("skipped", f"No limit was found up to {words:,} words, the most that is sent.")
    if target.generates:
        replies["streamed, "] = await _send(target, words, stream=True, **target.route.streamed_usage)

    statuses = {reply.status for reply in replies.values()}
    if statuses & {401, 403, 429}:
        raise Interrupted(f"the key's limits refused {words:,} words before their length was judged")
    wrong = {how: reply for how, reply in replies.items() if not 400 <= reply.status < 500}
    if not wrong:
        both = ", streamed and not" if target.generates else ""
        return Finding("pass", f"{words:,} words got HTTP {' and '.join(map(str, sorted(statuses)))}{both}.")
    if all(reply.status == 200 and "x-partywall-truncated" in reply.headers for reply in wrong.values()):
        summary = f"{words:,} words were cut to fit, which only a response header said."
        return Finding("warning", summary, "Turn off truncation by default, unless every client expects it.")
    answers = "; ".join(how + _describe(reply, words) for how, reply in wrong.items())
    return Finding(
        "fault", f"{words:,} words, too many for the model, were not refused: {answers}.", LENGTH_FIX
    )


async def _send(target: Target, words: int, **fields: object) -> HttpReply:
    # A server that runs on with a refused request may read what the last one left behind.
    await target.ask(target.endpoint.a, canary_text(target.endpoint.a))
    options: Json = {"max_tokens": 16, **fields} if target.generates else {}
    return await target.send(target.endpoint.b, random_text(words), **options)


def _may_have_fit(reply: HttpReply, words: int) -> bool:
    read = reply.prompt_tokens or words
    return succeeded(reply) and not _aborted(reply) and read >= words


def _aborted(reply: HttpReply) -> bool:
    return any(dig(item, "choices", 0, "finish_reason") in ("abort", "error") for item in reply.objects)


def _describe(reply: HttpReply, words: int) -> str:
    if reply.status != 200:
        return f"HTTP {reply.status}"
    if not succeeded(reply) or _aborted(reply):
        return "HTTP 200 with an error inside"
    read = reply.prompt_tokens
    return f"HTTP 200 after reading {read:,} of the tokens" if read and read < words else "HTTP 200"


async def check_padding(target: Target) -> Finding:
    """Padding before left truncation leaves only pads, so that every input gives the same result."""
    texts = unrelated_texts(2)

    async def contrast(**fields: object) -> float | None:
        options: Json = {"documents": texts[:1], **fields}
        replies = [await target.send(target.endpoint.b, text, **options) for text in texts]
        if fields and all(reply.status in (400, 422) for reply in replies):
            return None
        if not all(map(succeeded, replies)):
            raise Interrupted(
                f"a short input got HTTP {max(reply.status for reply in replies)} and no result"
            )
        return distance(*map(numbers, replies))

    plain = await contrast()
    if not plain:
        return Finding("skipped", "Different inputs give the same result even without padding.")
    padded = await contrast(padding="max_length", truncate_prompt_tokens=12, truncation_side="left")
    if padded is None:
        return Finding("pass", "The endpoint refuses padding with left truncation.")
    if padded < plain / 1000:
        return Finding("fault", "Two different inputs gave the same result, with HTTP 200.", PADDING_FIX)
    return Finding("pass", "Two different inputs kept different results.")
