"""The items of a request's input, and the messages that they come to."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from partywall.core.conversation import Message, ToolCall
from partywall.http.protocols.common.content import (
    JsonArguments,
    MediaPart,
    Parts,
    RefusalPart,
    TextPart,
    text_of,
)
from partywall.http.protocols.responses.tools import CUSTOM_INPUT, full_name
from partywall.http.transport.wire import ByType, Label, Wire
from partywall.serving.kept import Reference

Content = str | Parts[Annotated[TextPart | RefusalPart | MediaPart, ByType()]]


class _Item(Wire):
    inert = {"status": ["completed"]}
    echoed = True


class MessageItem(_Item):
    never_hints = {"tool_calls", "tool_call_id"}  # of the chat API

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> Message:
        return Message(self.role, text_of(self.content))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Parts[TextPart] = []
    summary: Parts[TextPart] = []

    def message(self) -> Message:
        return Message("assistant", reasoning=text_of(self.content or self.summary))


class _CallItem(_Item):
    call_id: Label
    name: Label
    namespace: Label | None = None

    def call_with(self, arguments: str | dict[str, Any]) -> Message:
        call = ToolCall(self.call_id, full_name(self.namespace, self.name), arguments)
        return Message("assistant", tool_calls=(call,))


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: JsonArguments

    def message(self) -> Message:
        return self.call_with(self.arguments)


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def message(self) -> Message:
        return self.call_with({CUSTOM_INPUT: self.input})


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Label
    output: Content

    def message(self) -> Message:
        return Message("tool", text_of(self.output), tool_call_id=self.call_id)


class ItemReference(Wire):
    type: Literal["item_reference"] = "item_reference"
    id: str

    def reference(self) -> Reference:
        request_id = self.id.partition("_")[2].rpartition("_")[0]
        return Reference(response_id(request_id), self.id)


WholeItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem


def _untyped(item: dict[str, Any]) -> str:
    return "item_reference" if item.keys() <= {"id", "type"} else "message"


InputItem = Annotated[WholeItem | ItemReference, ByType(_untyped)]


def response_id(request_id: str) -> str:
    return f"resp_{request_id}"


def item_id(prefix: str, request_id: str, index: int) -> str:
    """It names its response, so that an item needs no record of its own."""
    return f"{prefix}_{request_id}_{index}"


def as_messages(items: Iterable[WholeItem | ItemReference], kept: Mapping[str, Message]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a prompt."""
    turns: list[list[Message]] = []
    for item in items:
        piece = kept[item.id] if isinstance(item, ItemReference) else item.message()
        if isinstance(item, ReasoningItem) and not piece.reasoning:
            continue
        if turns and _continues(turns[-1][-1], piece):
            turns[-1].append(piece)
        else:
            turns.append([piece])
    return [_joined(turn) for turn in turns]


def _continues(last: Message, piece: Message) -> bool:
    if last.role != "assistant" or piece.role != "assistant" or piece.reasoning:
        return False
    return bool(piece.tool_calls or last.tool_calls or last.reasoning)


def _joined(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    return Message(
        "assistant",
        "".join(piece.content for piece in turn),
        reasoning=turn[0].reasoning,
        tool_calls=tuple(call for piece in turn for call in piece.tool_calls),
    )
