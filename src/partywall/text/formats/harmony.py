"""gpt-oss: a series of messages, each with a header that names its channel and perhaps a tool."""

from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.json_calls import JsonArguments
from partywall.text.replies.marks import marks
from partywall.text.replies.scanner import NAME, SPACE

_MARKS = marks("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END_MESSAGE, _END_CALL = _MARKS
_ASSISTANT = f"{_START}assistant"
_TYPE = rf" ?(?:{_CONSTRAIN}? ?(?:json|code))?{_MESSAGE}"
_ANY_CHANNEL = f"{_CHANNEL}(?:commentary|analysis)"
_TO_TOOL = rf" to=functions\.{NAME}"

HARMONY = ReplyFormat(
    _MARKS,
    Calls(
        JsonArguments(),
        first=f"(?:{_ASSISTANT}{_TO_TOOL}{_ANY_CHANNEL}|(?:{_ASSISTANT})?{_ANY_CHANNEL}{_TO_TOOL}){_TYPE}",
        last=SPACE + _END_CALL,
    ),
    reasoning=Span(
        f"(?:{_ASSISTANT})?{_CHANNEL}analysis{_MESSAGE}", f"{_END_MESSAGE}|(?=[{_START}{_CHANNEL}])"
    ),
    frames=f"(?:{_ASSISTANT})?{_CHANNEL}(?:final|commentary){_TYPE}|{_ASSISTANT}{_MESSAGE}?|{_END_MESSAGE}",
    header=_ASSISTANT,
    end_tokens=("<|call|>", "<|return|>"),
    answer_opener="<|channel|>final<|message|>",
)
