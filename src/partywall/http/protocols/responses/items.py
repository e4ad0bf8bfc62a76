"""The items of a request's input, and the messages that they come to."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import TypeAdapter

from partywall.core.conversation import Message, SignedReasoning, ToolCall
from partywall.http.protocols.common.content import (
    ImagePart,
    JsonArguments,
    MediaPart,
    Parts,
    RefusalPart,
    TextPart,
    images_of,
    text_of,
)
from partywall.http.protocols.responses.tools import CUSTOM_INPUT, full_name
from partywall.http.transport.wire import ByType, Label, Place, Wire
from partywall.serving.context import RequestContext
from partywall.serving.kept import Reference

Content = str | Parts[Annotated[TextPart | RefusalPart | ImagePart | MediaPart, ByType()]]

_SIGNED = TypeAdapter(SignedReasoning)


class _Item(Wire):
    inert = {"status": ["completed"]}
    echoed = True


class MessageItem(_Item):
    never_hints = {"tool_calls", "tool_call_id"}  # of the chat API

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> Message:
        return Message(self.role, text_of(self.content), images=images_of(self.content))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Parts[TextPart] = []
    summary: Parts[TextPart] = []
    encrypted_content: str = ""

    @cached_property
    def signed(self) -> tuple[SignedReasoning, ...]:
        try:
            return (_SIGNED.validate_json(b64decode(self.encrypted_content)),)
        except ValueError:  # another server wrote it, or there is none
            return ()

    def report(self, context: RequestContext, place: Place = ()) -> None:
        super().report(context, place)
        if self.signed:
            context.fields.signatures.add("input.encrypted_content")
        elif self.encrypted_content:
            context.fields.ignore("input.encrypted_content")

    def message(self) -> Message:
        reasoning = text_of(self.content or self.summary)
        return Message("assistant", reasoning=reasoning, signed_reasoning=self.signed)


def encrypted_content(signed: SignedReasoning) -> str:
    """Only encoded: the name is OpenAI's. It has the text too, as clients may drop an item's content."""
    return b64encode(_SIGNED.dump_json(signed)).decode()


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
        return Message("tool", text_of(self.output), tool_call_id=self.call_id, images=images_of(self.output))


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
        if isinstance(item, ReasoningItem) and not _has_reasoning(piece):
            continue
        if turns and _continues(turns[-1][-1], piece):
            turns[-1].append(piece)
        else:
            turns.append([piece])
    return [_joined(turn) for turn in turns]


def _has_reasoning(piece: Message) -> bool:
    return bool(piece.reasoning or piece.signed_reasoning)


def _continues(last: Message, piece: Message) -> bool:
    if last.role != "assistant" or piece.role != "assistant":
        return False
    if piece.signed_reasoning:  # which may stand anywhere in a turn
        return True
    return not piece.reasoning and bool(piece.tool_calls or last.tool_calls or _has_reasoning(last))


def _joined(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    return Message(
        "assistant",
        "".join(piece.content for piece in turn),
        reasoning="".join(piece.reasoning for piece in turn),
        tool_calls=tuple(call for piece in turn for call in piece.tool_calls),
        images=tuple(image for piece in turn for image in piece.images),
        signed_reasoning=tuple(signed for piece in turn for signed in piece.signed_reasoning),
    )
