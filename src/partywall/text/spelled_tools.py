"""Tools, calls and results as the text of messages, for a template that would drop them."""

from collections.abc import Mapping, Sequence
from typing import Any

from partywall.text.formats.hermes import HERMES
from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.values import to_json
from partywall.text.traced import concat, own

Json = dict[str, Any]


def spell_out(chat: list[Json], tools: Sequence[Json], form: ReplyFormat, *, calls: bool) -> list[Json]:
    """Tell of `tools`, and with `calls` turn calls and results into text too."""
    form = form if form.written else HERMES
    spelled = _with_calls_as_text(chat, form) if calls else chat
    if not (tools and spelled):
        return spelled
    instruction = [
        "You can call these tools:\n",
        "\n".join(to_json(tool["function"]) for tool in tools),
        "\n\nTo call one, write ",
        own(form.written),
        ", with its name and a JSON object of arguments.",
        " Its result comes back between <tool_response> tags." * calls,
        "\n\n",
    ]
    # First of all, since tools are what requests have in common.
    return [spelled[0] | {"content": concat([*instruction, spelled[0]["content"] or ""])}, *spelled[1:]]


def _with_calls_as_text(chat: list[Json], form: ReplyFormat) -> list[Json]:
    spelled: list[Json] = []
    for before, message in zip([None, *chat], chat, strict=False):
        if message["role"] == "tool":
            result = own("<tool_response>\n") + message["content"] + own("\n</tool_response>")
            if before and before["role"] == "tool":  # some templates insist that roles alternate
                spelled[-1]["content"].append(result)
            else:
                spelled.append({"role": "user", "content": [result]})
        else:
            calls = [_call(form, call["function"]) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            spelled.append(rest | {"content": [*filter(None, [message["content"]]), *calls]})
    return [message | {"content": own("\n").join(message["content"])} for message in spelled]


def _call(form: ReplyFormat, function: Mapping[str, Any]) -> str:
    before, rest = form.written.split("NAME")
    between, after = rest.split("ARGUMENTS")
    arguments = form.write_arguments(function["arguments"])
    return concat([own(before), function["name"], own(between), arguments, own(after)])
