"""Kimi K3: elements such as <|open|>think<|sep|>…<|close|>think<|sep|>, with a type on each argument."""

import html

from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.marks import marks
from partywall.text.replies.scanner import NAME
from partywall.text.replies.tagged import KEY, Tagged

_MARKS = marks("<|open|>", "<|close|>", "<|sep|>")
_OPEN, _CLOSE, _SEPARATOR = _MARKS
_STATED = "(?P<string>string)|(?P<other>[a-z]{1,16})"

KIMI_K3 = ReplyFormat(
    _MARKS,
    Calls(
        Tagged(
            before_value=f'{_OPEN}argument key="{KEY}" type="(?:{_STATED})"{_SEPARATOR}',
            after_value=f"{_CLOSE}argument{_SEPARATOR}",
            closer=f"{_CLOSE}call{_SEPARATOR}",
            unescape_key=html.unescape,
        ),
        first=rf'{_OPEN}call tool="{NAME}"(?: index="\d{{1,9}}")?{_SEPARATOR}',
    ),
    reasoning=Span(
        f"{_OPEN}think{_SEPARATOR}", f"{_CLOSE}think{_SEPARATOR}|(?={_OPEN}(?:response|tools){_SEPARATOR})"
    ),
    frames=f"[{_OPEN}{_CLOSE}](?:response|tools|message){_SEPARATOR}",
    end_tokens=("<|end_of_msg|>",),
    reasoning_closer="<|close|>think<|sep|><|open|>response<|sep|>",
)
