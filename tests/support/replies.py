"""What a reader's pieces come to."""

import json
from typing import NamedTuple


class Turn(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []


def turn_of(pieces, parse=json.loads):
    calls = []
    for kind, text in pieces:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
    reasoning, content = (
        "".join(text for kind, text in pieces if kind == k) for k in ("reasoning", "content")
    )
    return Turn(reasoning, content, [(name, parse(arguments)) for name, arguments in calls])
