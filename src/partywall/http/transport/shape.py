"""Refuses JSON that is cheap to send and costly to read, before it is parsed.

Parsing and validating hold the GIL from start to end, so a thread doesn't spare the event loop.
"""

from collections.abc import Iterator

from partywall.core.errors import BodyTooLarge

MAX_NODES = 2**16  # objects, arrays and fields
MAX_ITEMS = 2**21  # token ids, mostly

_STEP = 2**16
_UNCOUNTED = bytes(set(range(256)) - set(b'"[{:,'))


def check_shape(body: bytes) -> None:
    if len(body) <= MAX_NODES:
        return
    nodes = items = 0
    for marks in _punctuation(body):
        commas = marks.count(b",")
        nodes, items = nodes + len(marks) - commas, items + commas
        if nodes > MAX_NODES:
            raise BodyTooLarge(f"The body has more than {MAX_NODES} objects, arrays and fields.")
        if items > MAX_ITEMS:
            raise BodyTooLarge(f"The body has more than {MAX_ITEMS} items.")


def _punctuation(body: bytes) -> Iterator[bytes]:
    """The opening brackets, colons and commas that are outside strings, a step at a time."""
    in_string, escape = 0, b""
    for start in range(0, len(body), _STEP):
        step = (escape + body[start : start + _STEP]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if step.endswith(b"\\") else b""
        pieces = step.translate(None, _UNCOUNTED).split(b'"')
        yield b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
