"""Finds which routes the endpoint serves for which models, and which fields each refuses."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from partywall.audit.canaries import random_text
from partywall.audit.endpoint import AuditedServer, Party
from partywall.audit.replies import HttpReply, describe_failure, dig, succeeded
from partywall.audit.routes import Route
from partywall.audit.targets import Target
from partywall.core.errors import SetupError

MAX_MODELS = 8
# Some refusals quote the whole request, so these go one at a time, and those that matter most go last.
OPTIONAL_FIELDS = ("request_id", "user", "metadata", "temperature", "store", "cache_salt", "max_tokens")
CONTEXT_FIELDS = (("max_model_len",), ("context_length",), ("meta", "n_ctx"), ("max_input_tokens",))

Models = dict[str, int | None]  # each one's context length, if it is declared


async def choose_models(endpoint: AuditedServer, asked: Sequence[str]) -> Models:
    """Sends nothing that a metered endpoint bills."""
    reply = await endpoint.request(endpoint.a, "/v1/models")
    if reply.status in (400, 401):
        reply = await endpoint.request(endpoint.a, "/v1/models", anthropic_headers=True)
    _require_accepted(endpoint.a, {reply.status})
    entries = reply.find("data") if reply.status == 200 else None
    listed = {}
    for entry in entries if isinstance(entries, list) else []:
        limits = (dig(entry, *path) for path in CONTEXT_FIELDS)
        if isinstance(name := dig(entry, "id"), str):
            listed[name] = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if asked:
        return {name: listed.get(name) for name in asked}
    if not listed:
        raise SetupError(
            f"/v1/models lists no model (HTTP {reply.status}); check the URL and key A, or give --model"
        )
    if len(listed) > MAX_MODELS:
        raise SetupError(f"the endpoint lists {len(listed)} models; choose among them with --model")
    return listed


async def discover(
    endpoint: AuditedServer, models: Models, routes: Sequence[Route], *, need_every_model: bool
) -> tuple[list[Target], list[tuple[Target, str]]]:
    """The targets that both keys can use, and those that seem to exist but can't be audited, with why."""
    usable, unusable = [], []
    for model, context_tokens in models.items():
        statuses = set()
        for route in routes:
            for path in route.paths:
                target = Target(endpoint, route, path, model, context_tokens, route.shortest_reply)
                target, reply = await _try(target)
                statuses.add(reply.status)
                if succeeded(reply):
                    if succeeded(second := await target.send(endpoint.b, random_text(4))):
                        usable.append(await _shorten_replies(target))
                    else:
                        _require_accepted(endpoint.b, {second.status})
                        unusable.append((target, f"Key B got {describe_failure(second)}."))
                    break
                if reply.status >= 500 and reply.status != 501:
                    unusable.append((target, f"Key A got {describe_failure(reply)}."))
                    break
        seen = ", ".join(map(str, sorted(statuses)))
        if need_every_model and not any(target.model == model for target in usable):
            _require_accepted(endpoint.a, statuses)
            raise SetupError(f"no route serves {model!r} to both keys (key A got HTTP {seen}); check --model")
        if not any(target.model == model for target in (*usable, *(failed for failed, _ in unusable))):
            first = Target(endpoint, routes[0], routes[0].paths[0], model, None, shortest_reply=1)
            unusable.append(
                (first, f"This model was not audited: no route served it (key A got HTTP {seen}).")
            )
    if not usable:
        _require_accepted(endpoint.a, statuses)
        raise SetupError("no route serves any listed model to both keys; check the URL and the keys' access")
    return usable, unusable


async def _try(target: Target) -> tuple[Target, HttpReply]:
    """Sends a small request, again without each optional field that a strict server names in a refusal."""
    reply = await target.send(target.endpoint.a, random_text(4), request_id=secrets.token_hex(8))
    named = [name for name in OPTIONAL_FIELDS if name in reply.text and name not in target.refused_fields]
    if reply.status in (400, 422) and named:
        return await _try(replace(target, refused_fields=target.refused_fields | {named[0]}))
    return target, reply


async def _shorten_replies(target: Target) -> Target:
    """Each token after the first adds time and noise, and only some servers insist on more than one."""
    shorter = replace(target, shortest_reply=1)
    if target.shortest_reply > 1 and succeeded(await shorter.send(target.endpoint.a, random_text(4))):
        return shorter
    return target


def _require_accepted(party: Party, statuses: set[int]) -> None:
    if 401 in statuses:
        raise SetupError(
            f"the endpoint refused key {party.name} (HTTP 401); check --key-{party.name.lower()}"
        )
