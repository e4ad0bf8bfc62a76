"""Where a request's prompt leaves each declared prefix, and why. It compares with declared text only."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from partywall.config.models import PrefixConfig
from partywall.core.conversation import Conversation, Message, Tool
from partywall.core.prefixes import COUNTED_PAGE_TOKENS, SharedPrefix
from partywall.core.relay import MessagePrefix
from partywall.core.tokens import Tokens
from partywall.serving.catalog import HostedChat, ServedGenerator
from partywall.serving.prefixes.rehearsal import Prompt
from partywall.serving.prefixes.room import Measured
from partywall.tenancy.reports import PrefixReport
from partywall.text.divergence import SHOWN, Divergence, common_length, diverge
from partywall.text.message_prefixes import opens, without_developers
from partywall.text.prefixes import declared_tools
from partywall.text.tokenizer import Tokenizer

_WORD_TOKENS = 4

_REASONS = {
    "not_in_effect": "the prefix is not in effect",
    "audience": "the tenant is not in the prefix's audience",
    "role": "the request and the prefix begin in different roles; a prefix with none is for raw completions",
    "tool_order": "the request has the same tools, but they or their keys are in another order",
    "tools": "the request's tools are not the prefix's",
    "white_space": "the white space differs",
    "accents": "the letters look the same, but are composed differently in Unicode",
    "date": "a date or a time differs; move it after the prefix",
    "other_text": "the text differs",
    "boundary": "the text is the same, but is divided differently; end the prefix between words",
    "prompt_logprobs": "a request for the prompt's logprobs reads no cache",
    "short": f"it matches, but is shorter than a page of {COUNTED_PAGE_TOKENS} tokens",
    "backend": "it matches, but the model's backend does not share it",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    name: str
    tokens: int
    matched_tokens: int  # at a provider all or none
    shared_tokens: int
    cause: str | None  # None if the request begins with all of it, and that is shared
    reason: str
    # Where the request leaves the prefix. All are None if it doesn't.
    before: str | None = None
    prefix_text: str | None = None
    request_text: str | None = None


@dataclass(frozen=True, slots=True)
class _Match:
    tokens: int
    shareable: int
    parting: Divergence | None = None
    cause: str | None = None


def explain(
    model: ServedGenerator | HostedChat,
    prompt: Prompt,
    tenant: str,
    declared: Measured,
    report: PrefixReport | None,
) -> Explanation:
    """`report` is what a server says of this prefix, if one has."""
    prefix, problem = declared.prefix, report.problem if report else declared.problem
    if isinstance(model, ServedGenerator):
        match = _match_tokens(model.tokenizer, cast(SharedPrefix, prefix), cast(Tokens, prompt.tokens))
    elif isinstance(prefix, MessagePrefix):
        match = _match_messages(prefix, declared.tokens, cast(Conversation, prompt.conversation))
    else:  # it could not be encoded
        match = _Match(0, 0)

    is_isolated = bool(model.config.provider and model.config.provider.field)
    most = 0 if is_isolated else report.shared if report and report.shared is not None else declared.tokens
    blocking = {
        "not_in_effect": bool(problem),
        "audience": prefix.audience is not None and tenant not in prefix.audience,
        "prompt_logprobs": not prompt.reads_cache,
    }
    causes = [cause for cause, holds in blocking.items() if holds]
    shared = 0 if causes else min(match.shareable, most)
    causes += _differences(declared, prompt.conversation, match)
    if not causes and not shared:
        causes.append("backend" if match.shareable else "short")
    reasons = [_REASONS[cause] + (f": {problem}" if cause == "not_in_effect" else "") for cause in causes]
    if causes and shared and declared.tokens - shared < COUNTED_PAGE_TOKENS:
        reasons.append("that costs nothing, since it is after the prefix's last whole page")
    parting = match.parting
    return Explanation(
        name=declared.name,
        tokens=declared.tokens,
        matched_tokens=match.tokens,
        shared_tokens=shared,
        cause=causes[0] if causes else None,
        reason="; and ".join(reasons) or "the request begins with all of it",
        before=parting.before if parting else None,
        prefix_text=parting.declared if parting else None,
        request_text=parting.sent if parting else None,
    )


def _match_tokens(tokenizer: Tokenizer, prefix: SharedPrefix, tokens: Tokens) -> _Match:
    declared, sent = prefix.ids, tuple(tokens.ids[: len(prefix.ids) + 4 * SHOWN])
    count = common_length(declared, sent)
    # A prompt's last token is always computed, since the reply begins from its logits.
    shareable = min(count, len(tokens) - 1) // COUNTED_PAGE_TOKENS * COUNTED_PAGE_TOKENS
    if count == len(declared):
        return _Match(count, shareable)
    start, end = max(0, count - 2 * SHOWN), count + 4 * SHOWN
    parting = diverge(tokenizer.decode(declared[start:end]), tokenizer.decode(sent[start : end + SHOWN]))
    # A difference further on than the next word is not why their tokens part here.
    if parting and parting.place <= len(tokenizer.decode(declared[start : count + _WORD_TOKENS])):
        return _Match(count, shareable, parting, parting.kind)
    before = tokenizer.decode(declared[start:count])[-SHOWN:]
    ours, theirs = (
        "|".join(tokenizer.decode([n]) for n in ids[count : count + 8]) for ids in (declared, sent)
    )
    return _Match(count, shareable, Divergence(count, before, ours, theirs, "other_text"), "boundary")


def _match_messages(prefix: MessagePrefix, tokens: int, conversation: Conversation) -> _Match:
    prefix = replace(prefix, messages=tuple(without_developers(prefix.messages)))
    conversation = replace(conversation, messages=without_developers(conversation.messages))
    if opens(conversation, prefix):
        return _Match(tokens, tokens)
    declared = _spell(prefix.tools, prefix.messages)
    sent = _spell(conversation.tools[: len(prefix.tools)], conversation.messages[: len(prefix.messages)])
    if parting := diverge(declared, sent):
        return _Match(0, 0, parting, parting.kind)
    end = len(declared)
    return _Match(
        0, 0, Divergence(end, declared[-SHOWN:], "", sent[end : end + SHOWN], "other_text"), "boundary"
    )


def _spell(tools: Sequence[Tool], messages: Sequence[Message]) -> str:
    """A provider's own layout is not known, so this one is only for people."""
    lines = [
        f"tool: {json.dumps(_definition(tool) | {'strict': tool.strict}, sort_keys=True)}" for tool in tools
    ]
    for message in messages:
        extras = [message.name or "", *["with images"] * bool(message.images)]
        lines.append(f"{' '.join([message.role, *filter(None, extras)])}: {message.content}")
    return "\n".join(lines)


def _definition(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _differences(declared: Measured, conversation: Conversation | None, match: _Match) -> list[str]:
    if not match.cause:
        return []
    if not match.shareable and declared.config and _roles_differ(declared.config, conversation):
        return ["role"]
    if conversation and (of_tools := _tool_cause(declared, conversation, match.cause)):
        # A template may lay the tools out after the text, which the request may have left already.
        return [of_tools] if match.cause == "other_text" else [match.cause, of_tools]
    return [match.cause]


def _roles_differ(config: PrefixConfig, conversation: Conversation | None) -> bool:
    if config.tokens is not None or config.messages == []:  # which don't say how they begin
        return False
    ours = config.messages[0].role if config.messages else config.role
    theirs = conversation.messages[0].role if conversation else None
    return ours != theirs and {ours, theirs} != {"system", "developer"}


def _tool_cause(declared: Measured, conversation: Conversation, cause: str) -> str | None:
    ours = [_definition(tool) for tool in declared_tools(declared.config)] if declared.config else []
    theirs = [_definition(tool) for tool in conversation.tools]
    # A provider is sent the operator's copy of the tools, and the request's own may follow them.
    is_hosted = isinstance(declared.prefix, MessagePrefix)
    leading = theirs[: len(ours)] if is_hosted else theirs
    if json.dumps(ours, sort_keys=is_hosted) == json.dumps(leading, sort_keys=is_hosted):
        return None
    if all(tool in theirs for tool in ours) and (is_hosted or len(ours) == len(theirs)):
        return "tool_order"
    return "tools" if cause == "other_text" else None
