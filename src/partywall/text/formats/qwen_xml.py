"""Qwen3-Coder, Qwen3.5, Nemotron and Seed-OSS: <function=f><parameter=key>value</parameter></function>"""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.marks import END, marks
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.tagged import KEY, Tagged

_MARKS = marks("<tool_call>", "<seed:tool_call>", "</tool_call>", "</seed:tool_call>")
_OPENERS, _CLOSERS = "".join(_MARKS[:2]), "".join(_MARKS[2:])
_FUNCTION = f"<function={NAME}>"
_NEXT_TAG = "<parameter=|</function>"

QWEN_XML = ReplyFormat(
    _MARKS,
    Calls(
        Tagged(
            before_value=rf"<parameter={KEY}>\n?",
            # These tags are no tokens, so one ends a value only where it would make sense. Models also
            # leave one out.
            after_value=rf"\n?</parameter>(?={SPACE}(?:{_NEXT_TAG}|[{_CLOSERS}{END}]))"
            rf"|\n(?=<parameter=|</function>{SPACE}[{_CLOSERS}{END}])",
            # With no tag on either side, and prose after it, a function is only an example.
            closer=f"</function>(?={SPACE}(?:[{_OPENERS}{_CLOSERS}{END}]|<function=))|(?=[{_CLOSERS}])",
        ),
        first=rf"(?:[{_OPENERS}]{SPACE}|\n){_FUNCTION}",  # Qwen3-Coder often leaves out the opener
        bare=_FUNCTION,
        following=SPACE + _FUNCTION,
        last=f"{SPACE}[{_CLOSERS}]?",
    ),
)
