"""GLM and Laguna: <tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>"""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.marks import END, marks
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.tagged import KEY, Tagged

_MARKS = marks("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_CALL, _END_CALL, _KEY, _END_KEY, _VALUE, _END_VALUE = _MARKS

GLM = ReplyFormat(
    _MARKS,
    Calls(
        Tagged(
            before_value=f"{_KEY}{KEY}{_END_KEY}{SPACE}{_VALUE}",
            after_value=f"{_END_VALUE}|(?={_END_CALL}{END})",
            closer=_END_CALL,
        ),
        first=f"{_CALL}{SPACE}{NAME}",
    ),
    end_tokens=("<|observation|>", "<|user|>", "</assistant>"),
)
