"""A request's reasoning settings, as the options of a chat template.

A setting that changes nothing on this template is named as ignored.
"""

from dataclasses import dataclass
from typing import Any

from partywall.core.conversation import Conversation
from partywall.core.fields import FieldReport
from partywall.text.template import THINKING_SWITCHES, ChatTemplate

_EFFORT, _BUDGET = "reasoning_effort", "thinking_budget"


@dataclass(frozen=True, slots=True)
class TemplateSettings:
    options: dict[str, Any]
    may_think: bool


@dataclass(frozen=True, slots=True)
class _Switch:
    """One field's say on whether the model reasons."""

    field: str
    on: bool
    insists: bool = True  # False for a field that only prefers it


def template_settings(
    template: ChatTemplate, conversation: Conversation, fields: FieldReport, *, structured: bool
) -> TemplateSettings:
    """A `structured` reply is held to a grammar from its first token, which leaves no room for reasoning."""
    options = dict(conversation.template_options)
    switches = _switches_among(options, template, fields)
    for name in sorted(options.keys() - template.options):
        message = f"This model's chat template has no option {name[:64]!r}."
        fields.refuse("chat_template_kwargs", message, code=None)
        del options[name]
    asked = conversation.reasoning
    if asked.mode in ("on", "auto") and conversation.ending == "continue":  # the answer has begun
        fields.ignore(fields.spelling("thinking"))
    elif asked.mode:
        switches.append(_Switch(fields.spelling("thinking"), asked.mode != "off", asked.mode != "auto"))
    unread = []
    for name, value in ((_EFFORT, asked.effort), (_BUDGET, asked.budget)):
        if value is not None and name not in options and template.reads(name, value):
            options[name] = value
        elif value is not None:
            unread.append(name)
    # To a switch, an effort is either none or some.
    if asked.effort and not switches and _has_control(template):
        wanted = asked.effort != "none"
        if wanted != template.thinks_unasked:
            switches.append(_Switch(fields.spelling(_EFFORT), wanted, insists=False))
            unread = [name for name in unread if name != _EFFORT]
    for name in unread:
        fields.ignore(fields.spelling(name))

    thinks = _decide(switches, template, fields, structured)
    if thinks and template.thinking_switch:
        options[template.thinking_switch] = True
    return TemplateSettings(options, may_think=thinks is not False)


def _switches_among(options: dict[str, Any], template: ChatTemplate, fields: FieldReport) -> list[_Switch]:
    """Also takes out of `options` the reasoning options of other models' templates."""
    switches = []
    for name in (*THINKING_SWITCHES, _EFFORT, _BUDGET):
        if name not in options:
            continue
        field, is_read = f"chat_template_kwargs.{name}", name in template.options
        value = options[name] if is_read else options.pop(name)
        if name in THINKING_SWITCHES and isinstance(value, bool):
            if not is_read or name == template.thinking_switch:
                switches.append(_Switch(field, value))
        elif not is_read:
            fields.ignore(field)
    return switches


def _decide(
    switches: list[_Switch], template: ChatTemplate, fields: FieldReport, structured: bool
) -> bool | None:
    """The first switch decides. None leaves it to the template."""
    thinks = False if structured else None
    for switch in switches:
        if not _has_control(template):
            fields.ignore(switch.field)
        elif structured and switch.on and switch.insists:
            message = f"{switch.field} can't be on with structured output or a forced tool call."
            fields.refuse(switch.field.removesuffix(".enable_thinking"), message, code=None)
        elif thinks is None:
            thinks = switch.on
        elif thinks != switch.on:
            fields.ignore(switch.field)
    return thinks


def _has_control(template: ChatTemplate) -> bool:
    """Reasoning that the prompt opens can be closed there, even if the template has no switch."""
    return template.thinking_switch is not None or template.thinks_unasked
