"""Whether a tool definition or a response schema reaches the prompt, where a cache could keep it."""

from partywall.audit.canaries import random_words
from partywall.audit.endpoint import Interrupted
from partywall.audit.findings import Finding
from partywall.audit.replies import describe_failure, succeeded
from partywall.audit.routes import Prompt
from partywall.audit.targets import Target

FEW_WORDS, MORE_WORDS = 4, 28
NOUNS = {"tools": "a tool definition", "schema": "a response schema"}


async def why_not_tested(target: Target) -> Finding | None:
    """None if the target's carrier can be tested. Where no counts are reported, it has to be."""
    noun, words = NOUNS[target.carrier], random_words(MORE_WORDS)
    counts = []
    for length in (FEW_WORDS, MORE_WORDS):
        reply = await target.send(target.endpoint.b, Prompt("Hello", words[:length], target.carrier))
        if reply.status in (401, 402, 408, 429):
            raise Interrupted(f"a request with {noun} got HTTP {reply.status}")
        if 400 <= reply.status < 500 or reply.status == 501:
            return Finding("skipped", f"The endpoint refuses {noun} (HTTP {reply.status}).")
        if not succeeded(reply):
            summary = f"Not tested: a request with {noun} got {describe_failure(reply)}."
            return Finding("warning", summary, "If tenants send these, fix that and audit again.")
        counts.append(reply.prompt_tokens)
    short, long = counts
    added = MORE_WORDS - FEW_WORDS
    if short and long and long - short < added / 4:
        return Finding(
            "skipped",
            f"The text of {noun} doesn't enter the prompt: it had {short:,} tokens, "
            f"and {long:,} with {added} more words there.",
        )
    return None
