"""The tools of a Responses request. To the model, each is a function with one name."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from partywall.core.conversation import Tool
from partywall.http.protocols.common.content import ToolName
from partywall.http.transport.wire import ByType, Place, Wire
from partywall.serving.chat import MAX_TOOLS
from partywall.serving.context import RequestContext
from partywall.text.schemas import Schema

CUSTOM_INPUT = "input"  # the one argument that a custom tool's text travels in

HostedType = Literal[
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "tool_search",
    "mcp",
    "code_interpreter",
    "programmatic_tool_calling",
    "image_generation",
    "computer",
    "computer_use_preview",
    "shell",
    "local_shell",
    "apply_patch",
    "clock",
    "video_read",
]


class _ClientTool(Wire):
    inert = {"defer_loading": [False], "async": [False], "allowed_callers": [["direct"]]}
    hints = {"defer_loading", "output_schema"}

    name: ToolName
    description: str = ""


class FunctionTool(_ClientTool):
    type: Literal["function"]
    parameters: Schema = {}
    strict: bool = False

    def tool(self, name: str) -> Tool:
        return Tool(name, self.description, self.parameters, self.strict)


class CustomFormat(Wire):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.type == "grammar":  # the model is shown it, and not held to it
            context.fields.ignore("tools.format")


class CustomTool(_ClientTool):
    """It takes free text."""

    type: Literal["custom"]
    format: CustomFormat = CustomFormat(type="text")

    def tool(self, name: str) -> Tool:
        text: Schema = {"type": "string"}
        if self.format.type == "grammar":
            text["description"] = (
                f"It must match this {self.format.syntax} grammar:\n{self.format.definition}"
            )
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(name, self.description, parameters)


class NamespaceTool(Wire):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, ByType()]], Field(max_length=MAX_TOOLS, fail_fast=True)
    ]


class HostedTool(Wire):
    """One that only OpenAI can run, or only its models know. The model isn't shown it."""

    echoed = True

    type: HostedType

    def report(self, context: RequestContext, place: Place = ()) -> None:
        context.fields.ignore(f"tools.{self.type}")


ResponseTool = FunctionTool | CustomTool | NamespaceTool | HostedTool


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(tools: Iterable[ResponseTool], allowed: Set[str] | None) -> Iterator[OfferedTool]:
    """`allowed` has full names, and None allows all."""

    def is_allowed(namespace: str | None, name: str) -> bool:
        return allowed is None or full_name(namespace, name) in allowed

    for each in tools:
        if isinstance(each, FunctionTool | CustomTool) and is_allowed(None, each.name):
            yield OfferedTool(each.tool(each.name), each.name, None, each.type == "custom")
        elif isinstance(each, NamespaceTool):
            members = [member for member in each.tools if is_allowed(each.name, member.name)]
            for index, member in enumerate(members):
                tool = member.tool(full_name(each.name, member.name))
                if each.description and not index:  # said once, at its first tool
                    tool = replace(tool, description=f"{each.name}: {each.description}\n{tool.description}")
                yield OfferedTool(tool, member.name, each.name, member.type == "custom")


class ChosenResponseTool(Wire):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class ChosenHostedTool(Wire):
    echoed = True

    type: HostedType

    def report(self, context: RequestContext, place: Place = ()) -> None:
        context.fields.refuse("tool_choice", f"tool_choice: this server has no {self.type} tool to force.")


class AllowedTools(Wire):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[Annotated[ChosenResponseTool | HostedTool, ByType()]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ]
