"""Gemma 4: <|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>"""

import json
import re

from partywall.text.replies.argument_types import literal
from partywall.text.replies.brackets import Brackets
from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.literals import Literal
from partywall.text.replies.marks import marks, spell
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.values import from_json

_MARKS = marks("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
_CHANNEL, _END_CHANNEL, _CALL, _END_CALL, _QUOTE = _MARKS
_PARTS = re.compile(
    rf"{_QUOTE}(?P<string>[^{_QUOTE}]*+){_QUOTE}|(?P<word>[^\s{_QUOTE}:,{{}}\[\]][^{_QUOTE}:,{{}}\[\]]*+)(?P<key>:)?"
)


def _as_json(part: re.Match[str]) -> str:
    if part["word"] is None:
        return json.dumps(spell(part["string"]))
    word = part["word"].rstrip()
    return json.dumps(word) + ":" if part["key"] else json.dumps(literal(word))


GEMMA_4 = ReplyFormat(
    _MARKS,
    Calls(
        Literal(
            Brackets("{", "}", {_QUOTE: _QUOTE}), lambda text: from_json(f"{{{_PARTS.sub(_as_json, text)}}}")
        ),
        first=rf"{_CALL}{SPACE}call:{NAME}{SPACE}\{{",
        last=SPACE + _END_CALL,
    ),
    reasoning=Span(f"{_CHANNEL}(?:thought)?", _END_CHANNEL),
    frames=_END_CHANNEL,
    end_tokens=("<|tool_response>", "<turn|>"),
    reasoning_closer="<channel|>",
)
