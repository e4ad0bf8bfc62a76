"""The shape in which a template takes a message, as found by rendering some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from partywall.text.system_messages import TemplateMessage
from partywall.text.traced import own

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_USER = {"role": "user", "content": "probe_text"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_TURNS: list[TemplateMessage] = [
    {"role": "assistant", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
]


@dataclass(frozen=True, slots=True)
class MessageSupport:
    needs_parts: bool = False  # templates for images show nothing of content that is a string
    knows_developer: bool = True  # as other than the system
    reasoning_key: str = "reasoning_content"

    @classmethod
    def probe(cls, render: Callable[[Sequence[TemplateMessage]], str]) -> Self:
        """`render` gives "" if the template refuses the messages."""
        needs_parts = "probe_text" not in render([_USER]) and "probe_text" in render([cls(True).adapt(_USER)])

        def shown(*messages: TemplateMessage) -> str:
            return render([cls(needs_parts).adapt(message) for message in messages])

        def opened_by(role: str) -> str:
            return shown({"role": role, "content": "probe_first"}, _USER).lower()

        # A template that prints any role that it is given has never heard of this one.
        developer, printed = opened_by("developer"), opened_by("stranger").replace("stranger", "developer")
        knows_developer = "probe_first" in developer and developer not in (printed, opened_by("system"))
        keys = (
            key
            for key in _REASONING_KEYS
            if any("probe_thought" in shown(_USER, {**turn, key: "probe_thought"}) for turn in _TURNS)
        )
        return cls(needs_parts, knows_developer, next(keys, _REASONING_KEYS[0]))

    def adapt(self, message: TemplateMessage) -> dict[str, Any]:
        adapted = dict(message)
        role = "system" if message["role"] == "developer" and not self.knows_developer else message["role"]
        adapted["role"] = own(role) if role in _ROLES else role  # templates make tokens from it
        if "reasoning_content" in adapted:
            adapted[self.reasoning_key] = adapted.pop("reasoning_content")
        if self.needs_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        return adapted
