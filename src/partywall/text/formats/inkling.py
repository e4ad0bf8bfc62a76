"""Inkling: a series of messages, each of thinking, text or one call in JSON."""

from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.json_calls import JsonCall
from partywall.text.replies.marks import ANY_MARK, marks
from partywall.text.replies.scanner import SPACE

_MARKS = marks(
    *("<|message_model|>", "<|end_message|>"),
    *("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
)
_MODEL, _END_MESSAGE, _THINKING, _TEXT, _INVOKE = _MARKS

INKLING = ReplyFormat(
    _MARKS,
    Calls(JsonCall(), first=rf"{_MODEL}[^\s{ANY_MARK}]{{0,256}}{_INVOKE}{SPACE}(?=\{{)"),
    reasoning=Span(_THINKING, _END_MESSAGE),
    frames=f"[{_MODEL}{_TEXT}{_END_MESSAGE}]",
    header=_MODEL,
    end_tokens=("<|content_model_end_sampling|>",),
    answer_opener="<|content_text|>",
)
