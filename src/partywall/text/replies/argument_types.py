"""Gives an argument that was written as bare text the type that its tool's schema asks for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from partywall.text.replies.values import Unreadable, from_json, from_python
from partywall.text.schemas import listed, pointed_at

MAX_SUBSCHEMAS = 256  # to look through for one argument

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
    int: "number",
    float: "number",
}


def typed(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """Where a string is allowed, the text stays one unless it spells a value of another allowed type."""
    members = (each.get("properties") for each in _alternatives(parameters, parameters))
    schemas = [each[key] for each in members if isinstance(each, Mapping) and key in each]
    allowed = _types({"anyOf": schemas or [parameters.get("additionalProperties")]}, parameters)
    if allowed == {"string"}:
        return text
    value = literal(text)
    is_allowed = _TYPE_NAMES[type(value)] in allowed - {"string"}
    return text if "string" in allowed and not is_allowed else value


def literal(text: str) -> Any:
    """The value that the text spells, or else the text."""
    for read in (from_json, from_python):
        with suppress(Unreadable):
            return read(text)
    return text


def _types(schema: Mapping[str, Any], root: Mapping[str, Any]) -> set[str]:
    names: list[Any] = []
    for each in _alternatives(schema, root):
        names += listed(each, "type") or [each.get("type")]
        values = [each["const"]] if "const" in each else listed(each, "enum")
        names += [_TYPE_NAMES.get(kind) for kind in set(map(type, values))]
        names += ["null"] * (each.get("nullable") is True)
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def _alternatives(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schema, and all that it combines or refers to, once each. No one has checked that it is valid."""
    found, seen = [schema], {id(schema)}
    for each in found:
        reference = each.get("$ref")
        parts = [pointed_at(root, reference)] if isinstance(reference, str) and reference[:1] == "#" else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            parts += listed(each, keyword)[:MAX_SUBSCHEMAS]
        for part in parts:
            if isinstance(part, Mapping) and id(part) not in seen and len(found) < MAX_SUBSCHEMAS:
                found.append(part)
                seen.add(id(part))
    return found
