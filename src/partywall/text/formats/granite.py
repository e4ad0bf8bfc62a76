"""Granite 3: <|tool_call|> before a JSON list. With thinking on, the answer is between <response> tags."""

from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.json_calls import JsonCall
from partywall.text.replies.marks import marks

_FRAMES = marks("<response>", "</response>")

GRANITE = ReplyFormat(
    marks("<|tool_call|>") + _FRAMES,
    JsonCall().between("<|tool_call|>"),
    frames="|".join(_FRAMES),
    signs=("<|start_of_role|>", "<|tool_call|>"),
    written='<|tool_call|>[{"name": "NAME", "arguments": ARGUMENTS}]',
)
