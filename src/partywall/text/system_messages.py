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
    shows_late: bool  # after a user's

    @classmethod
    def probe(cls, render: Callable[[Sequence[TemplateMessage]], str]) -> Self:
        """`render` gives "" if the template refuses the messages."""
        twice, late = render([_FIRST, _PROBE, _USER]), render([_USER, _PROBE, _ASSISTANT, _USER])
        return cls("probe_first" in twice and "probe_other" in twice, "probe_other" in late)

    def adapt(self, messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
        """Opening system messages become one. A later one joins the user's turn, where it stands."""
        turns: list[list[TemplateMessage]] = []
        opening, follows_moved = True, False
        for message in messages:
            is_system = message["role"] in _ROLES
            opening = opening and is_system
            moved = is_system and not opening and not self.shows_late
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
