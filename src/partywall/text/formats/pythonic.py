"""Llama 4, LFM2 and Olmo 3: f(key='value'), as Python writes a call."""

from dataclasses import replace

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.literals import PYTHON_ARGUMENTS, PYTHON_HEAD
from partywall.text.replies.marks import marks
from partywall.text.replies.scanner import NEVER, SPACE
from partywall.text.replies.values import to_json


def _between(opener: str, closer: str, *, bare: bool = False) -> ReplyFormat:
    first, last = marks(opener, closer)
    calls = Calls(
        PYTHON_ARGUMENTS,
        first=rf"{first}{SPACE}\[?{SPACE}{PYTHON_HEAD}",
        bare=rf"{SPACE}\[{SPACE}{PYTHON_HEAD}" if bare else NEVER,
        following=rf"{SPACE},?{SPACE}{PYTHON_HEAD}",
        last=rf"{SPACE},?{SPACE}\]?{SPACE}{last}?",
    )
    return ReplyFormat((first, last), calls)


def _keywords(arguments: object) -> str:
    if not isinstance(arguments, dict):  # as a model broke them
        return str(arguments)
    return ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())


LFM_2 = replace(
    _between("<|tool_call_start|>", "<|tool_call_end|>"),
    signs=("List of tools: ",),
    written="<|tool_call_start|>[NAME(ARGUMENTS)]<|tool_call_end|>",
    write_arguments=_keywords,
)
OLMO_3 = _between("<function_calls>", "</function_calls>")
LLAMA_4 = replace(
    _between("<|python_start|>", "<|python_end|>", bare=True), end_tokens=("<|eom|>", "<|eot|>")
)
