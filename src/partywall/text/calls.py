"""Tools and calls as a prompt holds them, and the forms in which models write a call."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import orjson

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. Formats differ in what stands around it."""

    opener: str
    closer: str = ""
    arguments: str = "arguments"  # the key
    listed: bool = False  # one opener, then an array of calls
    bare: bool = False  # at the start of a reply, a call needs no opener


HERMES = CallFormat("<tool_call>", "</tool_call>")  # also Qwen 2.5 and 3
LLAMA = CallFormat("<|python_tag|>", arguments="parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True)
FORCED = CallFormat('{"tool_calls":', listed=True)
"""A reply that is JSON throughout, which any engine can enforce for any model."""

NO_PARAMETERS: Json = {"type": "object", "properties": {}}

_PROBE_TOOL = {"function": {"name": "probe_tool", "description": "Probes."}}
_PROBE_CALL = {"id": "123456789", "function": {"name": "probe_call", "arguments": {"a": 1}}}
_PROBE_CHAT: list[Json] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "tool_call_id": "123456789", "content": "b"},
]

_INSTRUCTION = """You can call these tools:
{tools}

To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>, with its name and a JSON \
object of arguments. Its result comes back between <tool_response> tags.

"""


@dataclass(frozen=True, slots=True)
class ToolSupport:
    """What a template does with tools, as found by rendering some."""

    shows_tools: bool
    shows_calls: bool
    form: CallFormat | None  # None if the model learned one that we can't read

    @classmethod
    def probe(cls, render: Callable[[list[Json], list[Json]], str]) -> Self:
        """`render` takes messages and tools, and gives "" if the template refuses them."""
        chat, tools = (
            [canonical_message(message, None) for message in _PROBE_CHAT],
            [canonical_tool(_PROBE_TOOL)],
        )
        offer, history = render(chat[:1], tools), re.sub(r"\s", "", render(chat, tools))
        if "probe_tool" not in offer:
            return cls(False, False, HERMES)
        if "probe_call" not in history:
            return cls(True, False, HERMES if HERMES.opener in offer else None)
        for form in (HERMES, MISTRAL, LLAMA):
            before = "" if form.bare else form.opener + "[" * form.listed
            if f'{before}{{"name":"probe_call","{form.arguments}":{{"a":1}}' in history:
                return cls(True, True, form)
        return cls(True, True, None)

    def adapt(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
    ) -> tuple[list[Json], list[Json]]:
        """Messages and tools in OpenAI's form, as this template must get them to leave nothing out."""
        chat = [canonical_message(message, self.form) for message in messages]
        offered = [canonical_tool(tool) for tool in tools]
        if self.shows_calls:
            return chat, offered
        return (_spell_out(chat, []), offered) if self.shows_tools else (_spell_out(chat, offered), [])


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


def canonical_message(message: Mapping[str, Any], form: CallFormat | None) -> Json:
    """From OpenAI's form to the one that templates are written for."""
    result = {key: value for key, value in message.items() if value is not None and value != []}
    result.setdefault("content", "")
    if "tool_call_id" in result:
        result["tool_call_id"] = _call_id(result["tool_call_id"], form)
    if "tool_calls" in result:
        result["tool_calls"] = [
            {
                "id": _call_id(call["id"], form),
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": _arguments(call["function"]["arguments"]),
                },
            }
            for call in result["tool_calls"]
        ]
    return result


def _spell_out(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """For a template that would drop them: tools, calls and results as plain text, in the Hermes format."""
    spelled: list[Json] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before and before["role"] == "tool":  # some templates insist that roles alternate
                spelled[-1]["content"].append(result)
            else:
                spelled.append({"role": "user", "content": [result]})
        else:
            calls = [f"<tool_call>{_line(call)}</tool_call>" for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            spelled.append(rest | {"content": [*filter(None, [message["content"]]), *calls]})
    for message in spelled:
        message["content"] = "\n".join(message["content"])
    if tools and spelled:
        # First of all, since tools are what requests have in common.
        spelled[0]["content"] = (
            _INSTRUCTION.format(tools="\n".join(map(_line, tools))) + spelled[0]["content"]
        )
    return spelled


def _line(call_or_tool: Json) -> str:
    return json.dumps(call_or_tool["function"], ensure_ascii=False)


def _call_id(given: str, form: CallFormat | None) -> str:
    """Mistral's templates take only nine letters and digits."""
    return sha256(given.encode()).hexdigest()[:9] if form is MISTRAL else given


def _arguments(given: object) -> object:
    """A model may have written broken JSON, and must be able to see that and the error that it caused."""
    if not isinstance(given, str):
        return given
    try:
        return orjson.loads(given or "{}")
    except orjson.JSONDecodeError:
        return given
