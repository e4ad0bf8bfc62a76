"""Gemma 4: <|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>"""

import json
import re
from collections.abc import Mapping
from typing import Any

from partywall.text.replies.argument_types import literal, typed
from partywall.text.replies.brackets import Brackets
from partywall.text.replies.format import Calls, ReplyFormat, Span
from partywall.text.replies.literals import Literal
from partywall.text.replies.marks import marks, spell
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.values import QUOTED, Unreadable, from_json, from_python

_MARKS = marks("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
_CHANNEL, _END_CHANNEL, _CALL, _END_CALL, _QUOTE = _MARKS
_PARTS = re.compile(
    rf"{_QUOTE}(?P<string>[^{_QUOTE}]*+){_QUOTE}"
    rf"|(?P<quoted>{QUOTED})|(?P<bracket>[{{}}\[\]])"
    rf"|(?P<word>[^\s{_QUOTE}:,][^{_QUOTE}:,{{}}\[\]]*+)(?P<key>:)?"
)


def _parse(text: str, parameters: Mapping[str, Any]) -> Any:
    """Keys and values may be bare words, and models also put plain quotes around a string."""
    depth, key = 0, ""

    def as_json(part: re.Match[str]) -> str:
        nonlocal depth, key
        if part["bracket"]:
            depth += 1 if part[0] in "{[" else -1
            return part[0]
        if part["word"] is None:
            return json.dumps(from_python(part[0]) if part["quoted"] else spell(part["string"]))
        word = part["word"].rstrip()
        if word[0] in "\"'":  # and it is never closed
            raise Unreadable
        if part["key"]:
            key = word
            return json.dumps(word) + ":"
        return json.dumps(
            literal(word) if depth or word in ("null", "None") else typed(word, key, parameters)
        )

    return from_json(f"{{{_PARTS.sub(as_json, text)}}}")


GEMMA_4 = ReplyFormat(
    _MARKS,
    Calls(
        Literal(Brackets("{", "}", {_QUOTE: _QUOTE}), _parse),
        first=rf"{_CALL}{SPACE}call:{NAME}{SPACE}\{{",
        last=SPACE + _END_CALL,
    ),
    reasoning=Span(f"{_CHANNEL}(?:thought)?", _END_CHANNEL),
    frames=_END_CHANNEL,
    end_tokens=("<|tool_response>", "<turn|>"),
    reasoning_closer="<channel|>",
)
