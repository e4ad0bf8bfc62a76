"""Hermes, and Qwen 2.5 and 3: <tool_call>{"name": "f", "arguments": {}}</tool_call>"""

from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.json_calls import JsonCall
from partywall.text.replies.marks import marks

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"

HERMES = ReplyFormat(
    marks(_OPENER, _CLOSER),
    JsonCall(trigger=_OPENER).between(_OPENER, _CLOSER),
    signs=(_OPENER,),
    written='<tool_call>{"name": "NAME", "arguments": ARGUMENTS}</tool_call>',
)
