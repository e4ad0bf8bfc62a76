"""The constraint that a request's tools and output format come to."""

from collections.abc import Mapping, Sequence
from typing import Any

from partywall.core.conversation import ChoiceOutput, JsonOutput, OutputFormat, RegexOutput, Tool
from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.jobs import Constraint
from partywall.text.calls import NO_PARAMETERS
from partywall.text.enforceable import make_enforceable, may_have_too_few_members
from partywall.text.formats.forced import FORCED_CALL
from partywall.text.replies.format import Syntax
from partywall.text.replies.json_calls import JsonCall
from partywall.text.schemas import Schema, adopt, serialize, unusable

MAX_FORCED_CALLS = 16


def format_constraint(output_format: OutputFormat | None, fields: FieldReport) -> Constraint | None:
    param = fields.spelling("response_format")
    match output_format:
        case JsonOutput():
            return Constraint(serialize(_content(output_format, "#", fields), param), param)
        case RegexOutput(pattern):
            return Constraint(serialize(pattern, param), param, kind="regex")
        case ChoiceOutput(texts):
            return Constraint(serialize(texts, param), param, kind="choice")
    return None


def forced_constraint(
    tools: Sequence[Tool], parallel: bool, otherwise: JsonOutput | None, fields: FieldReport
) -> Constraint:
    """The reply is calls in the FORCED format or, if `otherwise` is given, content of that format."""
    call, definitions = _call(tools, FORCED_CALL, fields, every=True)
    calls = {"type": "array", "items": call, "minItems": 1, "maxItems": MAX_FORCED_CALLS if parallel else 1}
    schema = _record({"tool_calls": calls})
    if otherwise:
        definitions["content"] = _content(otherwise, "#/$defs/content", fields)
        schema = {"anyOf": [schema, {"$ref": "#/$defs/content"}]}
    param = f"tools or {fields.spelling('response_format')}" if otherwise else "tools"
    return Constraint(serialize(schema | {"$defs": definitions}, param), "tools")


def strict_constraint(tools: Sequence[Tool], form: Syntax, fields: FieldReport) -> Constraint | None:
    """The model decides whether to call, in its own format. A strict tool is then held to its schema."""
    if not any(tool.strict for tool in tools):
        return None
    if not (isinstance(form, JsonCall) and form.trigger):
        raise InvalidRequest(
            "This model writes tool calls in a format that no schema can be enforced on. Leave out strict, "
            "set tool_choice to required, or name a tool.",
            param="tools",
        )
    call, definitions = _call(tools, form, fields, every=False)
    schema = {"type": "array", "items": call, "minItems": 1} if form.listed else call
    return Constraint(serialize(schema | {"$defs": definitions}, "tools"), "tools", form.trigger, form.bare)


def _content(output: JsonOutput, root: str, fields: FieldReport) -> Schema:
    if output.schema is None:
        return {"type": "object", "additionalProperties": True}
    return _adopt(output.schema, fields.spelling("response_format"), root, fields)


def _call(
    tools: Sequence[Tool], form: JsonCall, fields: FieldReport, *, every: bool
) -> tuple[Schema, dict[str, Schema]]:
    """The schema of a call to any of `tools`, and the definitions to which it refers."""
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        root = f"#/$defs/tool{index}"
        arguments = (
            _adopt(tool.parameters or NO_PARAMETERS, "tools", root, fields) if every or tool.strict else {}
        )
        if arguments.setdefault("type", "object") != "object":
            raise unusable("a tool's parameters must have the type object", "tools")
        definitions[f"tool{index}"] = arguments
        calls.append(_record({"name": {"const": tool.name}, form.arguments: {"$ref": root}}))
    return {"anyOf": calls}, definitions


def _adopt(schema: Mapping[str, Any], param: str, root: str, fields: FieldReport) -> Schema:
    adopted = adopt(schema, param, root)
    if make_enforceable(adopted, root):
        fields.ignore(f"{param}.anyOf")
    if may_have_too_few_members(adopted):
        fields.ignore(f"{param}.minProperties")
    return adopted


def _record(members: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
