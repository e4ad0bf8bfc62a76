"""Tools and response formats: their wire form, and the constraint that they come to."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from partywall.api.wire import ANY, Label, Wire
from partywall.core.jobs import Constraint
from partywall.text.calls import FORCED, CallFormat, canonical_tool
from partywall.text.schemas import Schema, adopt, serialize, unusable

MAX_TOOLS = 128
MAX_FORCED_CALLS = 16

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(Wire):
    name: _Name
    description: str = ""
    parameters: Schema = {}
    strict: bool = False


class Tool(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"cache_control": ANY}

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        return canonical_tool({"function": dict(self.function)})


def _distinct(tools: list[Tool]) -> list[Tool]:
    if len({tool.function.name for tool in tools}) < len(tools):
        raise ValueError("two tools have the same name")
    return tools


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True), AfterValidator(_distinct)]


class ChosenFunction(Wire):
    name: _Name


class NamedTool(Wire):
    type: Literal["function"]
    function: ChosenFunction


class TextFormat(Wire):
    type: Literal["text"]


class ObjectFormat(Wire):
    type: Literal["json_object"]


class NamedSchema(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"strict": ANY}  # a schema is always enforced

    name: Label = ""
    description: str = ""
    definition: Schema = Field(alias="schema")


class SchemaFormat(Wire):
    type: Literal["json_schema"]
    json_schema: NamedSchema


ResponseFormat = Annotated[TextFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")]


def format_constraint(response_format: ResponseFormat | None) -> Constraint | None:
    if response_format is None or isinstance(response_format, TextFormat):
        return None
    return Constraint(serialize(_content(response_format, "#"), "response_format"), "response_format")


def forced_constraint(tools: Sequence[Tool], parallel: bool, otherwise: ResponseFormat | None) -> Constraint:
    """The reply is calls in the FORCED format or, if `otherwise` is given, content of that format."""
    call, definitions = _call(tools, FORCED, every=True)
    calls = {"type": "array", "items": call, "minItems": 1, "maxItems": MAX_FORCED_CALLS if parallel else 1}
    schema = _record({"tool_calls": calls})
    if otherwise:
        definitions["content"] = _content(otherwise, "#/$defs/content")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/content"}]}
    param = "tools or response_format" if otherwise else "tools"
    return Constraint(serialize(schema | {"$defs": definitions}, param), "tools")


def strict_constraint(tools: Sequence[Tool], form: CallFormat) -> Constraint | None:
    """The model decides whether to call, in its own format. A strict tool is then held to its schema."""
    if not any(tool.function.strict for tool in tools):
        return None
    call, definitions = _call(tools, form, every=False)
    schema = {"type": "array", "items": call, "minItems": 1} if form.listed else call
    return Constraint(serialize(schema | {"$defs": definitions}, "tools"), "tools", form.opener, form.bare)


def _content(response_format: ResponseFormat, root: str) -> Schema:
    if isinstance(response_format, SchemaFormat):
        return adopt(response_format.json_schema.definition, "response_format", root)
    return {"type": "object", "additionalProperties": True}


def _call(tools: Sequence[Tool], form: CallFormat, *, every: bool) -> tuple[Schema, dict[str, Schema]]:
    """The schema of a call to any of `tools`, and the definitions to which it refers."""
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        root, given = f"#/$defs/tool{index}", tool.for_template()["function"]
        arguments = adopt(given["parameters"], "tools", root) if every or tool.function.strict else {}
        if arguments.setdefault("type", "object") != "object":
            raise unusable("a tool's parameters must have the type object", "tools")
        definitions[f"tool{index}"] = arguments
        calls.append(_record({"name": {"const": given["name"]}, form.arguments: {"$ref": root}}))
    return {"anyOf": calls}, definitions


def _record(members: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
