"""DeepSeek V3.2 and V4: <DSML invoke name="f"><DSML parameter name="key" string="true">value…"""

from partywall.text.replies.format import Calls, ReplyFormat
from partywall.text.replies.marks import mark
from partywall.text.replies.scanner import NAME, SPACE
from partywall.text.replies.tagged import KEY, Tagged

_DSML = mark("\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}")
_OPEN, _CLOSE = f"<{_DSML} ?", f"</{_DSML} ?"
_STATED = "(?P<string>true)|(?P<other>false)"
_CALLS = "(?:function_|tool_)?calls>"
_INVOKE = f'{SPACE}{_OPEN}invoke name="{NAME}"(?:>|(?= ?/>))'

DSML = ReplyFormat(
    (_DSML,),
    Calls(
        Tagged(
            before_value=f'{_OPEN}parameter name="{KEY}"(?: string="(?:{_STATED})")?>',
            after_value=f"{_CLOSE}parameter>",
            closer=f"{_CLOSE}invoke>|/>",
        ),
        first=_OPEN + _CALLS + _INVOKE,
        following=_INVOKE,
        last=SPACE + _CLOSE + _CALLS,
    ),
)
