"""A reply that is JSON throughout, which any engine can enforce for any model: {"tool_calls": […]}"""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.json_calls import JsonCall
from partywall.text.replies.scanner import SPACE

FORCED_CALL = JsonCall(listed=True)
FORCED = ReplyFormat(
    calls=Calls(
        FORCED_CALL,
        bare=SPACE.join(["", r"\{", '"tool_calls"', ":", r"\[", r"(?=\{)"]),
        following=rf"{SPACE},{SPACE}(?=\{{)",
        last=rf"{SPACE}\]{SPACE}\}}?",
    )
)
