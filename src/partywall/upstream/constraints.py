"""Which JSON Schemas may go to an engine. An engine's grammar skips what it can't express, without a word."""

from collections.abc import Iterator

import orjson

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint
from partywall.text.schemas import Schema, subschemas
from partywall.upstream.dialect import unsupported

_FORMATS = ("date", "time", "date-time", "uuid")
_SKIPPED = frozenset(
    {"multipleOf", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
    | {"uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas"}
)


def check_accepted(constraint: Constraint, accepted: bool) -> None:
    if not accepted:
        raise InvalidRequest(
            f"{constraint.param} needs the engine's grammar cache, which tenants share, "
            "and this model's operator has not accepted that.",
            param=constraint.param,
        )
    if constraint.trigger is not None:
        raise unsupported("strict", "it can't constrain a call in free text; set tool_choice to required")


def check_keywords(constraint: Constraint) -> None:
    """For SGLang and llama.cpp. vLLM makes this check itself, and falls back on another grammar engine."""
    for schema in subschemas(orjson.loads(constraint.schema)):
        for what in _skipped_in(schema):
            raise unsupported(constraint.param, f"its grammar would skip {what}")


def _skipped_in(schema: Schema) -> Iterator[str]:
    yield from (keyword for keyword in schema if keyword in _SKIPPED)
    if "format" in schema and schema["format"] not in _FORMATS:
        yield f"any format but {', '.join(_FORMATS)}"
    if {"pattern", "format"} & schema.keys() and {"minLength", "maxLength"} & schema.keys():
        yield "a length beside a pattern or a format"
    pattern = schema.get("pattern", "^$")
    if not (pattern.startswith("^") and pattern.endswith("$")):
        yield "a pattern that doesn't start with ^ and end with $"
    bounds = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    if bounds & schema.keys() and schema.get("type") != "integer":
        yield "the bounds of a number that isn't an integer"
