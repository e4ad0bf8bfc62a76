"""Which constraints may go to an engine. An engine's grammar skips what it can't express, without a word."""

import json
import re
from collections.abc import Iterator

import orjson
from pydantic_core import SchemaError, SchemaValidator, core_schema

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint
from partywall.text.schemas import Schema, subschemas
from partywall.upstream.dialect import unsupported

_FORMATS = ("date", "time", "date-time", "uuid")
_SKIPPED = frozenset(
    {"multipleOf", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
    | {"uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas"}
)


def unaccepted(constraint: Constraint, accepted: bool) -> Iterator[InvalidRequest]:
    if not accepted:
        yield InvalidRequest(
            f"{constraint.param} needs the engine's grammar cache, which tenants share, "
            "and this model's operator has not accepted that.",
            param=constraint.param,
        )
    if constraint.trigger is not None:
        yield unsupported("strict", "it can't constrain a call in free text; set tool_choice to required")


def skipped_keywords(constraint: Constraint) -> Iterator[InvalidRequest]:
    """For SGLang and llama.cpp. vLLM makes this check itself, and falls back on another grammar engine."""
    if constraint.kind == "json":
        skipped = (
            what for schema in subschemas(orjson.loads(constraint.schema)) for what in _skipped_in(schema)
        )
        for what in dict.fromkeys(skipped):
            yield unsupported(constraint.param, f"its grammar would skip {what}")


def pattern_of(constraint: Constraint) -> str:
    """For a constraint that is not JSON."""
    value = orjson.loads(constraint.schema)
    return value if constraint.kind == "regex" else f"({'|'.join(map(_literal, value))})"


def is_satisfied(constraint: Constraint, text: str) -> bool:
    """Whether a whole reply is of the right kind. An engine that can't compile a grammar may write freely."""
    if constraint.kind == "choice":
        return text in orjson.loads(constraint.schema)
    try:
        if constraint.kind == "json":
            json.loads(text)
        else:  # with Rust's engine, since a pattern can make Python's take for ever
            pattern = core_schema.str_schema(pattern=f"^(?:{pattern_of(constraint)})$")
            SchemaValidator(pattern).validate_python(text)
    except (ValueError, RecursionError, SchemaError):
        return False
    return True


def _literal(text: str) -> str:
    return re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", text)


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
