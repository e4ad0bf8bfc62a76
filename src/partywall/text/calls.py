"""Tools, calls and results, as a template must get them to leave nothing out."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any, Self

import orjson

from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.values import to_json
from partywall.text.spelled_tools import Json, spell_out

Render = Callable[[list[Json], list[Json]], str]
"""Takes messages and tools, and gives "" if the template refuses them."""

NO_PARAMETERS: Json = {"type": "object", "properties": {}}

PROBE_ARGUMENTS = {"text": "probe_value", "number": 1}
PROBE_USER = {"role": "user", "content": "a"}
PROBE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "a"},
                "number": {"type": "integer", "description": "b"},
            },
            "required": ["text"],
        },
    },
}


def probe_chat(*, calls: int = 1, arguments: str = to_json(PROBE_ARGUMENTS), **turn: str) -> list[Json]:
    """A turn with calls, and their results."""
    function = {"name": "probe_tool", "arguments": arguments}
    ids = [f"12345678{index}" for index in range(calls)]
    return [
        PROBE_USER,
        {"role": "assistant", "tool_calls": [{"id": each, "function": function} for each in ids], **turn},
        *({"role": "tool", "tool_call_id": each, "content": "probe_result"} for each in ids),
    ]


@dataclass(frozen=True, slots=True)
class ToolSupport:
    """What a template does with tools, as found by rendering some."""

    shows_tools: bool
    shows_calls: bool = True
    shows_calls_without_tools: bool = True
    shows_parallel_calls: bool = True
    shows_calls_beside_text: bool = True
    shows_calls_beside_text_and_reasoning: bool = True
    shows_broken_arguments: bool = True
    arguments_as_text: bool = False
    no_content: str | None = ""

    @classmethod
    def probe(cls, render: Render) -> Self:
        offered = [PROBE_TOOL]
        shows_tools = "probe_description" in render([PROBE_USER], offered)

        def shown(support: Self, chat: list[Json], tools: list[Json] = offered) -> str:
            return render(support._history(chat, ReplyFormat()), tools)

        def shows_calls(support: Self, calls: int = 1, tools: list[Json] = offered) -> bool:
            history = shown(support, probe_chat(calls=calls), tools)
            is_pythons = "'text': 'probe_value'" in history  # from a template that expects JSON as text
            return history.count("probe_value") == history.count("probe_result") == calls and not is_pythons

        shapes = (
            cls(shows_tools, arguments_as_text=as_text, no_content=no_content)
            for as_text, no_content in product((False, True), ("", None))
        )
        if (support := next(filter(shows_calls, shapes), None)) is None:
            return cls(shows_tools, shows_calls=False)
        rounds = [*probe_chat(content="probe_text"), *probe_chat(content="probe_text")[1:]]
        order = re.findall("probe_(text|value|result)", shown(support, rounds))
        broken = probe_chat(arguments="probe_value")
        with_both = shown(support, probe_chat(content="b", reasoning_content="a"))
        return replace(
            support,
            shows_calls_without_tools=shows_calls(support, tools=[]),
            shows_parallel_calls=shows_calls(support, calls=2),
            shows_calls_beside_text=order == ["text", "value", "result"] * 2,
            shows_broken_arguments="probe_value" in shown(support, broken),
            shows_calls_beside_text_and_reasoning="probe_value" in with_both,
        )

    def adapt(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]], form: ReplyFormat
    ) -> tuple[list[Json], list[Json]]:
        """From OpenAI's form. What the template would drop is spelled out as text."""
        offered = [canonical_tool(tool) for tool in tools]
        untold = [] if self.shows_tools else offered
        if self.shows_calls and (self.shows_calls_without_tools or offered):
            chat = self._history(messages, form)
            return spell_out(chat, untold, form, calls=False), offered
        chat = replace(self, arguments_as_text=False, no_content="")._canonical(messages, form)
        return spell_out(chat, untold, form, calls=True), offered

    def _history(self, messages: Sequence[Mapping[str, Any]], form: ReplyFormat) -> list[Json]:
        chat = self._canonical(messages, form)
        if not self.shows_parallel_calls:
            chat = list(_one_call_a_turn(chat, self.no_content))
        return [turn for message in chat for turn in self._with_calls_shown(message)]

    def _canonical(self, messages: Sequence[Mapping[str, Any]], form: ReplyFormat) -> list[Json]:
        chat, numbers = [], count()
        ids: dict[str, str] = {}
        for message in messages:
            turn = {key: value for key, value in message.items() if value is not None and value != []}
            turn["content"] = turn.get("content") or (self.no_content if "tool_calls" in turn else "")
            if "tool_call_id" in turn:
                given = turn["tool_call_id"]
                turn["tool_call_id"] = ids.get(given) or form.call_id(given, "", 0)
            if calls := turn.get("tool_calls"):
                ids |= {
                    call["id"]: form.call_id(call["id"], call["function"]["name"], next(numbers))
                    for call in calls
                }
                turn["tool_calls"] = [self._call(ids[call["id"]], call["function"]) for call in calls]
            chat.append(turn)
        return chat

    def _call(self, call_id: str, function: Mapping[str, Any]) -> Json:
        arguments = function["arguments"] or "{}"
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = to_json(arguments)
        elif not self.arguments_as_text and isinstance(arguments, str):
            parsed = _parsed(arguments)
            is_shown = isinstance(parsed, dict) or self.shows_broken_arguments
            arguments = parsed if is_shown else {"invalid_json": arguments}
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }

    def _with_calls_shown(self, message: Json) -> list[Json]:
        if not (message.get("tool_calls") and message["content"]):
            return [message]
        if not self.shows_calls_beside_text:
            return [
                {"role": "assistant", "content": message["content"]},
                message | {"content": self.no_content},
            ]
        if "reasoning_content" in message and not self.shows_calls_beside_text_and_reasoning:
            both = f"{message['reasoning_content']}\n\n{message['content']}"
            return [message | {"content": self.no_content, "reasoning_content": both}]
        return [message]


def canonical_tool(tool: Mapping[str, Any]) -> Json:
    """One order of keys and no flags, so that a shared prefix and every client render a tool alike."""
    function = tool["function"]
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": function.get("parameters") or NO_PARAMETERS,
        },
    }


def _one_call_a_turn(chat: list[Json], no_content: str | None) -> Iterator[Json]:
    """Each call but the first moves behind the result of the one before."""
    waiting: list[Json] = []
    for message in chat:
        if message["role"] == "tool":
            yield message
            yield from waiting[:1]
            del waiting[:1]
        else:
            yield from waiting  # which got no results
            calls = message.get("tool_calls", [])
            yield message | {"tool_calls": calls[:1]} if calls else message
            waiting = [
                {"role": "assistant", "content": no_content, "tool_calls": [call]} for call in calls[1:]
            ]
    yield from waiting


def _parsed(arguments: str) -> object:
    """A model may have written broken JSON, and must be able to see that and the error that it caused."""
    try:
        return orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return arguments
