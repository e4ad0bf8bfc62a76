"""Kimi K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>"""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.json_calls import JsonArguments
from partywall.text.replies.marks import marks
from partywall.text.replies.scanner import NAME, SPACE

_MARKS = marks(
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
)
_SECTION, _END_SECTION, _CALL, _ARGUMENTS, _END_CALL = _MARKS

KIMI_K2 = ReplyFormat(
    _MARKS,
    Calls(
        JsonArguments(),
        first=rf"{_CALL}{SPACE}(?:functions\.)?{NAME}:\d{{1,9}}{SPACE}{_ARGUMENTS}",
        last=SPACE + _END_CALL,
    ),
    frames=f"[{_SECTION}{_END_SECTION}]",
    call_id=lambda given, name, index: f"functions.{name}:{index}",  # the model reads the name from it
)
