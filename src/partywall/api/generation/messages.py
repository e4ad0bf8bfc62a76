"""Chat messages: their wire form, and their tokens."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from partywall.api.served import ServedModel
from partywall.api.wire import ANY, Label, Wire
from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens

MAX_MESSAGES = 4096
MAX_PARTS = 1024


class TextPart(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"cache_control": ANY, "prompt_cache_breakpoint": ANY}

    type: Literal["text"]
    text: str


class Message(Wire):
    inert: ClassVar[Mapping[str, Any]] = {"annotations": [[]], "tool_calls": [[]], "cache_control": ANY}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True)]
    name: Label | None = None

    def for_template(self) -> dict[str, Any]:
        content = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        return {"role": self.role, "content": content} | ({"name": self.name} if self.name else {})


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
TemplateOptions = Annotated[dict[str, Any], Field(max_length=64)]


def encode_chat(
    model: ServedModel, messages: Sequence[Message], options: TemplateOptions, add_generation_prompt: bool
) -> Tokens:
    if model.template is None:
        raise InvalidRequest(
            f"The model {model.name} has no chat template, so it takes no messages.", param="messages"
        )
    return model.template.encode(
        [message.for_template() for message in messages],
        options=options,
        add_generation_prompt=add_generation_prompt,
    )
