"""Values as models write them: in JSON, or as Python's literals."""

import json
import math
import re
from typing import Any

QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""

_PYTHON_PARTS = re.compile(
    f"(?P<string>{QUOTED})"
    r"""|(?P<key>[\w.$@-]{1,256}+)\s*+=|(?P<comma>,\s*+(?=[)\]}]))|[\w.]++|[()]|(?P<open>["'].*)""",
    re.DOTALL,
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_ESCAPES = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|.)|\"", re.DOTALL)


class Unreadable(ValueError):
    pass


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    """Refuses what can't be passed on as the model wrote it: a key given twice, or a number without end."""
    try:
        return json.loads(
            text, strict=False, object_pairs_hook=_members, parse_float=_finite, parse_constant=_finite
        )
    except (ValueError, RecursionError):
        raise Unreadable from None


def from_python(text: str) -> Any:
    """Also takes JSON's words, a string with line breaks in it, and `key=value` between braces."""
    return from_json(_PYTHON_PARTS.sub(_as_json, text))


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise Unreadable
    return unique


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise Unreadable
    return number


def _as_json(part: re.Match[str]) -> str:
    if part["string"]:
        return f'"{_ESCAPES.sub(_json_escape, part[0][1:-1])}"'
    if part["key"]:
        return f'"{part["key"]}":'
    return "" if part["comma"] else _AS_JSON.get(part[0], part[0])


def _json_escape(escape: re.Match[str]) -> str:
    text = escape[0]
    if len(text) > 2:
        return json.dumps(chr(int(text[2:], 16)))[1:-1]
    if text in ('"', "\\'"):
        return json.dumps(text[-1])[1:-1]
    return text if text[1] in '"\\/bfnrt' else "\\" + text  # Python keeps a backslash that escapes nothing
