"""Llama 3.1 to 3.3: {"name": "f", "parameters": {}}, alone or after <|python_tag|>"""

from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.json_calls import JsonCall
from partywall.text.replies.marks import marks

_TRIGGER = "<|python_tag|>"

LLAMA_3 = ReplyFormat(
    marks(_TRIGGER),
    JsonCall(trigger=_TRIGGER, arguments="parameters", bare=True).between(_TRIGGER),
    end_tokens=("<|eom_id|>", "<|eot_id|>"),
)
