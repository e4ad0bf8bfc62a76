"""Only what can't be enforced is dropped from a schema, and what is left admits no value that it didn't."""

import json
from typing import Annotated

import pytest
from llguidance import LLTokenizer
from pydantic import BaseModel, WithJsonSchema

from partywall.core.conversation import JsonOutput, Tool
from partywall.core.fields import FieldReport
from partywall.serving.constraints import forced_constraint, format_constraint
from partywall.text.grammar import failure, matcher_for

AHEAD = {"type": "string", "pattern": "^(?!a)b$"}
NUMBER, NULL = {"type": "number"}, {"type": "null"}


class Line(BaseModel):
    # As many releases of pydantic write a Decimal.
    price: Annotated[
        float, WithJsonSchema({"anyOf": [NUMBER, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]})
    ]


class Order(BaseModel):
    line: Line | None


def compiled(schema):
    fields = FieldReport()
    matcher = matcher_for(format_constraint(JsonOutput(schema), fields), LLTokenizer("byte"))
    matcher.compute_bitmask()
    return matcher, fields.ignored


def allows(matcher, text):
    return matcher.validate_tokens(list(text.encode())) == len(text)


def test_a_decimal_keeps_its_number_and_the_optional_model_around_it_stays():
    matcher, ignored = compiled(Order.model_json_schema())
    assert allows(matcher, '{"line": {"price": 1.5}}')
    assert allows(matcher, '{"line": null}')
    assert not allows(matcher, '{"line": {"price": "1"}}')
    assert ignored == ["response_format.anyOf"]


@pytest.mark.parametrize(
    "branch",
    [
        AHEAD,
        {"not": {}},
        {"type": "string", "pattern": r"\bx\b"},
        {"type": "string", "format": "binary"},
        {"type": "string", "pattern": r"^(a)\1$"},
        {"type": "array", "items": {"$ref": "#/$defs/unique"}},
        {"anyOf": [AHEAD, {"not": {}}]},
    ],
)
def test_a_branch_that_cannot_be_enforced_goes(branch):
    matcher, ignored = compiled({"anyOf": [branch, NUMBER], "$defs": {"unique": {"uniqueItems": True}}})
    assert (allows(matcher, "1"), allows(matcher, '"'), allows(matcher, "["), bool(ignored)) == (
        True,
        False,
        False,
        True,
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"type": "string", "pattern": r"^\(?=\\1$"}, {"type": "integer", "format": "int32"}]},
        {"type": "object", "propertyNames": {"type": "string"}, "unevaluatedProperties": True},
        {"type": "array", "uniqueItems": True, "maxItems": 1, "minContains": 2},
        {"type": ["string", "null"], "uniqueItems": True, "then": {}, "not": False},
    ],
)
def test_what_constrains_nothing_or_can_be_enforced_is_no_loss(schema):
    matcher, ignored = compiled(schema)
    assert (failure(matcher), ignored) == (None, [])


@pytest.mark.parametrize(
    "schema",
    [
        AHEAD,
        {"anyOf": [AHEAD, {"not": {}}]},
        {"anyOf": [{"type": "wrong"}, NUMBER]},
        {"oneOf": [{"anyOf": [AHEAD, NUMBER]}, {"type": "string"}]},
        {"prefixItems": [{"anyOf": [AHEAD, NUMBER, NULL]}, {"$ref": "#/prefixItems/0/anyOf/1"}]},
        {"type": "object", "propertyNames": {"maxLength": 3}},
    ],
)
def test_the_rest_is_refused(schema):
    assert failure(compiled(schema)[0])


def test_a_tool_that_cannot_be_enforced_is_not_dropped_from_among_the_tools():
    tools = [Tool("f", parameters={"properties": {"a": AHEAD}}), Tool("g")]
    assert failure(matcher_for(forced_constraint(tools, False, None, FieldReport()), LLTokenizer("byte")))


@pytest.mark.parametrize(
    ("pattern", "required", "may_go_on"),
    [("^n$", ["n"], False), ("^(n|m)$", ["n", "m"], False), ("^(n|m)$", ["n"], True), ("^n", ["n"], True)],
)
def test_no_comma_is_allowed_after_the_last_member_that_patterns_can_match(pattern, required, may_go_on):
    patterns = {pattern: {"type": "integer"}}
    matcher, _ = compiled(
        {"type": "object", "required": required, "additionalProperties": False, "patternProperties": patterns}
    )
    members = json.dumps(dict.fromkeys(required, 1)).removesuffix("}")
    assert (allows(matcher, members + "}"), allows(matcher, members + ",")) == (True, may_go_on)
    assert not allows(matcher, '{"n": "')


CLOSED = {"type": "object", "additionalProperties": False, "patternProperties": {"^n$": {"type": "integer"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"required": ["n"]}, CLOSED]},
        {"$ref": "#/$defs/a", "required": ["n"], "$defs": {"a": CLOSED}},
        CLOSED | {"anyOf": [{"required": ["n"]}]},
        CLOSED | {"required": ["n"], "patternProperties": CLOSED["patternProperties"] | {"^zz$": False}},
    ],
)
def test_nor_where_another_part_requires_the_member(schema):
    matcher, _ = compiled(schema)
    assert allows(matcher, '{"n": 1}')
    assert not any(allows(matcher, text) for text in ('{"n": 1,', '{"n": "', "{}"))


@pytest.mark.parametrize(("least", "named"), [(1, []), (2, ["response_format.minProperties"])])
def test_a_count_of_members_that_one_name_twice_would_meet_is_named(least, named):
    matcher, ignored = compiled({"type": "object", "minProperties": least})
    assert not allows(matcher, "{}")
    assert list(ignored) == named


def test_a_word_boundary_is_named():
    assert "word boundary" in failure(compiled({"type": "string", "pattern": r"\bx\b"})[0])
