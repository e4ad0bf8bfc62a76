"""The tags around reasoning with which a reply of any format may open.

A template often doesn't show them: many drop the reasoning of earlier turns without naming its tags.
"""

from partywall.text.replies.format import Span
from partywall.text.replies.marks import marks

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
