"""Finds a model's reply format from its chat template: the one that reads back what the template writes."""

import re
from os.path import commonprefix

from partywall.text.calls import PROBE_ARGUMENTS, PROBE_TOOL, PROBE_USER, Render, ToolSupport, probe_chat
from partywall.text.formats import FORMATS
from partywall.text.formats.hermes import HERMES
from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.reader import ReplyReader, marker_for, opened_by
from partywall.text.replies.values import Unreadable, from_json
from partywall.text.replies.writer import Piece

_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")


def find_format(source: str, render: Render, tools: ToolSupport) -> ReplyFormat | None:
    """None if the model learned one that we can't read."""
    if tools.shows_calls:
        fitting = (form for form in FORMATS.values() if _reads_calls(form, render, tools))
    else:
        fitting = (form for form in FORMATS.values() if form.signs and all(s in source for s in form.signs))
    knows_tools = tools.shows_calls or tools.shows_tools
    form = next(fitting, None if knows_tools else HERMES)  # which the prompt then teaches
    return form if form and _reads_reasoning(form, render) else None


def _reads_calls(form: ReplyFormat, render: Render, tools: ToolSupport) -> bool:
    chat, offered = tools.adapt(probe_chat(), [PROBE_TOOL], form)
    pieces = _read_turn(form, render(chat[:1], offered), render(chat, offered))
    try:
        arguments: object = from_json("".join(text for kind, text in pieces if kind == "arguments"))
    except Unreadable:
        return False
    return arguments == PROBE_ARGUMENTS


def _reads_reasoning(form: ReplyFormat, render: Render) -> bool:
    turn = {"role": "assistant", "content": "a", "reasoning_content": "probe_thought"}
    pieces = _read_turn(form, render([PROBE_USER], []), render([PROBE_USER, turn], []))
    return not any(kind == "content" and "probe_thought" in text for kind, text in pieces)


def _read_turn(form: ReplyFormat, prompt: str, history: str) -> list[Piece]:
    """A prompt often ends with a tag that the same turn doesn't have once it is history."""
    shared = _HALF_A_TAG.sub("", commonprefix([prompt, history]))  # noqa: RUF071  (these are no paths)
    begun = opened_by(marker_for(form).feed(shared), form)
    tools = {"probe_tool": PROBE_TOOL["function"]["parameters"]}
    reader = ReplyReader(form, tools, begun=begun, parallel=False)
    return reader.feed(history[len(shared) :]) + reader.finish("end_token")
