"""DeepSeek V3, R1 and V3.1: a name and JSON between tokens. Before V3.1, the JSON is in a code block."""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.json_calls import JsonArguments
from partywall.text.replies.marks import marks, spell
from partywall.text.replies.scanner import NAME, SPACE

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_MARKS = marks(
    *(f"<{_BAR}tool▁{name}{_BAR}>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"))
)
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = _MARKS
_TAIL = f"{SPACE}(?:```)?{SPACE}{_END_CALL}?{SPACE}"


def _with_head(head: str, written: str) -> ReplyFormat:
    calls = Calls(
        JsonArguments(),
        first=_CALLS + SPACE + _CALL + head,
        following=_TAIL + _CALL + head,
        last=f"{_TAIL}{_END_CALLS}?",
    )
    return ReplyFormat(_MARKS, calls, written=spell(_CALLS + _CALL + written + _END_CALL + _END_CALLS))


DEEPSEEK_V3 = _with_head(
    f"function{_SEPARATOR}{NAME}{SPACE}```json", f"function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```"
)
DEEPSEEK_V3_1 = _with_head(NAME + _SEPARATOR, f"NAME{_SEPARATOR}ARGUMENTS")
