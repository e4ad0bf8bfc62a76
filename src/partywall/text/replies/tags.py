"""The tags around reasoning with which a reply of any format may open."""

from collections.abc import Container

from partywall.text.replies.format import Span
from partywall.text.replies.marks import marks, spell

TAGS = tuple(
    Span(*marks(opener, closer))
    for opener, closer in [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
    ]
)
TAG_MARKS = tuple(mark for span in TAGS for mark in (span.opener, span.closer))


def tags_of(template: str, tokens: Container[str]) -> tuple[Span, ...]:
    """Any model may write <think>: some that do have it neither as a token nor in their template."""
    think, *others = TAGS
    return think, *(span for span in others if spell(span.opener) in tokens or spell(span.opener) in template)
