"""System messages in places where a template would refuse them, or drop them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

TemplateMessage = Mapping[str, Any]

_ROLES = ("system", "developer")
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_FIRST, _PROBE = {"role": "system", "content": "probe_first"}, {"role": "system", "content": "probe_other"}


@dataclass(frozen=True, slots=True)
class SystemSupport:
    """Where a template shows a system message that isn't the first message, as found by rendering some."""

    shows_second: bool  # straight after another
    shows_after: frozenset[str]  # the roles of the turns that it may follow

    @classmethod
    def probe(cls, render: Callable[[Sequence[TemplateMessage]], str]) -> Self:
        """`render` gives "" if the template refuses the messages."""

        def shows(*messages: TemplateMessage) -> bool:
            chats = ([{**m, "role": role} if m is _PROBE else m for m in messages] for role in _ROLES)
            shown = (render([_FIRST, *chat]) for chat in chats)
            return all(_FIRST["content"] in each and _PROBE["content"] in each for each in shown)

        shown_after = {
            "user": shows(_USER, _PROBE, _ASSISTANT, _USER) and shows(_USER, _PROBE),
            "assistant": shows(_USER, _ASSISTANT, _PROBE, _USER),
        }
        shown_after["tool"] = shown_after["user"]
        return cls(shows(_PROBE, _USER), frozenset(role for role, shown in shown_after.items() if shown))

    def adapt(self, messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
        """Opening system messages become one. A later one joins the user's turn, where it stands."""
        turns: list[list[TemplateMessage]] = []
        speaker: str | None = None  # of the last turn that wasn't the system's
        follows_moved = False
        for message in messages:
            is_system = message["role"] in _ROLES
            speaker = speaker if is_system else message["role"]
            opening = speaker is None
            moved = is_system and not opening and speaker not in self.shows_after
            if moved:
                message = {"role": "user", "content": message["content"]}
            if opening:
                joins = bool(turns) and not self.shows_second
            else:  # some templates insist that roles alternate
                joins = (moved or follows_moved) and turns[-1][0]["role"] == message["role"] == "user"
            if joins:
                turns[-1].append(message)
            else:
                turns.append([message])
            follows_moved = moved
        return [_joined(turn) for turn in turns]


def _joined(turn: list[TemplateMessage]) -> TemplateMessage:
    if len(turn) == 1:
        return turn[0]
    return {**turn[0], "content": "\n\n".join(message["content"] for message in turn)}


def has_later_system_message(messages: Sequence[TemplateMessage]) -> bool:
    return any(message["role"] in _ROLES for message in messages[1:])
