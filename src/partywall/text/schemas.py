"""Callers' JSON schemas: their limits, and how one becomes part of another."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import orjson

from partywall.core.errors import InvalidRequest

Schema = dict[str, Any]

MAX_SCHEMA_BYTES = 256 * 1024  # of all that one request asks to enforce
MAX_SCHEMA_DEPTH = 32

_HOLD_A_MAP = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "definitions"}


def unusable(reason: str, param: str) -> InvalidRequest:
    return InvalidRequest(f"A schema in {param} can't be used: {reason}.", param=param, code="invalid_schema")


def subschemas(schema: Schema) -> Iterator[Schema]:
    """The schema and those in it. The values of the likes of `const` and `default` are data, and left out."""
    for level in _levels(schema):
        yield from level


def adopt(schema: Mapping[str, Any], param: str, root: str = "#") -> Schema:
    """A copy that is fit to stand at the pointer `root` of the schema to be enforced."""
    copy: Schema = orjson.loads(serialize(schema, param))
    for depth, level in enumerate(_levels(copy)):
        if depth == MAX_SCHEMA_DEPTH:
            raise unusable(f"it nests more than {MAX_SCHEMA_DEPTH} schemas deep", param)
        for part in level:
            _adopt_part(part, param, root, is_root=not depth)
    # Given the chance, a model invents members. Output without them still satisfies the schema.
    if copy.keys() <= _PLAIN_OBJECT and _lists_its_members(copy):
        copy["additionalProperties"] = False
    return copy


def serialize(schema: object, param: str) -> str:
    try:
        data = orjson.dumps(schema)
    except orjson.JSONEncodeError:  # of all that it has parsed, orjson refuses to write only deep nesting
        raise unusable(f"it nests more than {MAX_SCHEMA_DEPTH} schemas deep", param) from None
    if len(data) > MAX_SCHEMA_BYTES:
        raise unusable(f"it is larger than {MAX_SCHEMA_BYTES} bytes", param)
    return data.decode()


def _levels(schema: Schema) -> Iterator[list[Schema]]:
    level = [schema]
    while level:
        yield level
        level = [child for parent in level for child in children(parent) if isinstance(child, dict)]


def children(schema: Schema) -> Iterator[object]:
    for keyword, value in schema.items():
        if keyword in _HOLD_A_MAP and isinstance(value, dict):
            yield from value.values()
        elif keyword in _HOLD_SCHEMAS:
            yield from value if isinstance(value, list) else [value]


def pointed_at(value: Any, pointer: str) -> object:
    """None if there is nothing there."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            value = value[
                int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def listed(part: Mapping[str, Any], keyword: str) -> list[Any]:
    value = part.get(keyword)
    return value if isinstance(value, list) else []


def _adopt_part(part: Schema, param: str, root: str, *, is_root: bool) -> None:
    if is_root:
        part.pop("$schema", None)
        part.pop("$id", None)
    # The first would let a caller switch enforcement off, and the second moves what a $ref means.
    for keyword in ("x-guidance", "$id"):
        if keyword in part:
            raise unusable(f"the keyword {keyword} is not supported there", param)
    if "$ref" in part:
        target = part["$ref"]
        if not isinstance(target, str) or not (target == "#" or target.startswith("#/")):
            raise unusable("a $ref must point into the same schema, as #/$defs/NAME does", param)
        part["$ref"] = root + target[1:]


def _lists_its_members(schema: Schema) -> bool:
    members, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(members, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in members for name in required)
    )
