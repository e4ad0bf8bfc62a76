"""Mistral: [TOOL_CALLS]f[ARGS]{} for each call, or in older models one [TOOL_CALLS] before a JSON list."""

import re
from hashlib import sha256

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.json_calls import JsonArguments, JsonCall
from partywall.text.replies.marks import marks
from partywall.text.replies.scanner import NAME, SPACE

_TRIGGER = "[TOOL_CALLS]"
_MARKS = marks(_TRIGGER, "[CALL_ID]", "[ARGS]")
_CALL, _ID, _ARGUMENTS = _MARKS


def _call_id(given: str, name: str, index: int) -> str:
    """Its templates take only nine letters and digits."""
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else sha256(given.encode()).hexdigest()[:9]


MISTRAL = ReplyFormat(
    _MARKS,
    Calls(JsonArguments(), first=rf"{_CALL}{SPACE}{NAME}(?:{_ID}\w{{0,64}})?(?:{_ARGUMENTS}|(?=\{{))"),
    call_id=_call_id,
)
MISTRAL_JSON = ReplyFormat(
    (_CALL,), JsonCall(trigger=_TRIGGER, listed=True).between(_TRIGGER), call_id=_call_id
)
