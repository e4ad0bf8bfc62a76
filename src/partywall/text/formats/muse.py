"""Muse: a series of messages, each to itself, the user or a tool. Arguments stand between tags."""

from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.marks import ANY_MARK, marks
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.tagged import KEY, Tagged

_MARKS = marks("<|start|>", "<|message|>", "<|eom|>", "<atem:function_calls>", "</atem:function_calls>")
_START, _MESSAGE, _END_MESSAGE, _CALLS, _END_CALLS = _MARKS
_ASSISTANT = f"{_START}assistant"
_INVOKE = f'{SPACE}<atem:invoke name="{NAME}">'

MUSE = ReplyFormat(
    _MARKS,
    Calls(
        Tagged(
            before_value=f'<atem:parameter name="{KEY}">',
            after_value="</atem:parameter>",
            closer="</atem:invoke>",
        ),
        first=rf"(?:{_ASSISTANT} to=[^\s{ANY_MARK}]{{1,256}}{_MESSAGE}{SPACE})?{_CALLS}{_INVOKE}",
        following=_INVOKE,
        last=SPACE + _END_CALLS,
    ),
    reasoning=Span(f"{_ASSISTANT} to=self{_MESSAGE}", _END_MESSAGE),
    frames=f"{_ASSISTANT}(?:(?: to=(?:user|commentary))?{_MESSAGE})?|{_END_MESSAGE}",
    header=_ASSISTANT,
    end_tokens=("<|eot|>",),
    answer_opener=" to=user<|message|>",
)
