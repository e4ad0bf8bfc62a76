"""Finds which routes the endpoint serves for which models, and speaks each route's dialect."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from partywall.audit.canaries import random_text
from partywall.audit.endpoint import AuditedServer, HttpReply, Interrupted, Json, Party, dig
from partywall.audit.sharing import Reading
from partywall.core.errors import SetupError

MAX_MODELS = 8
OPTIONAL_FIELDS = ("request_id", "user", "cache_salt")

Kind = Literal["chat", "completions", "vectors", "score", "rerank"]

# Where a route has several spellings, the first that answers is used.
ROUTES: list[tuple[Kind, list[str]]] = [
    ("chat", ["/v1/chat/completions"]),
    ("completions", ["/v1/completions"]),
    ("vectors", ["/v1/embeddings"]),
    ("vectors", ["/pooling"]),
    ("vectors", ["/classify"]),
    ("score", ["/v1/score", "/score"]),
    ("rerank", ["/v1/rerank", "/rerank", "/v2/rerank"]),
]


@dataclass(frozen=True)
class Target:
    """One model on one route."""

    endpoint: AuditedServer
    kind: Kind
    path: str
    model: str
    context_tokens: int | None  # as the model list declares it
    refused_fields: frozenset[str] = frozenset()

    @property
    def generates(self) -> bool:
        return self.kind in ("chat", "completions")

    async def send(
        self,
        party: Party,
        text: str,
        *,
        documents: Sequence[str] = ("a document",),
        request_id: str | None = None,
        **fields: Any,
    ) -> HttpReply:
        """Sends `text` as the prompt, the input or the query. Only score and rerank take `documents`."""
        inputs: dict[Kind, Json] = {
            "chat": {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "temperature": 0},
            "completions": {"prompt": text, "max_tokens": 1, "temperature": 0},
            "vectors": {"input": text},
            "score": {"text_1": text, "text_2": list(documents)},
            "rerank": {"query": text, "documents": list(documents)},
        }
        optional = {"user": party.user, "cache_salt": party.salt, "request_id": request_id}
        accepted = {
            name: value for name, value in optional.items() if value and name not in self.refused_fields
        }
        body = {"model": self.model, **inputs[self.kind], **accepted, **fields}
        return await self.endpoint.request(party, self.path, body, request_id)

    async def ask(self, party: Party, text: str, **options: Any) -> HttpReply:
        """`send`, for a request that has to succeed."""
        reply = await self.send(party, text, **options)
        if not succeeded(reply):
            raise Interrupted(f"an ordinary request from key {party.name} got {describe_failure(reply)}")
        return reply

    async def measure(self, party: Party, words: list[str]) -> Reading:
        """The reply is one token long, so its time is the time to the first token."""
        return reading(await self.ask(party, " ".join(words)))


def reading(reply: HttpReply) -> Reading:
    cached = reply.count("usage", "prompt_tokens_details", "cached_tokens")
    return Reading(reply.seconds, reply.count("timings", "cache_n") if cached is None else cached)


def results(reply: HttpReply) -> list[Any]:
    """The choices, vectors or scores, in input order."""
    items = reply.find("choices") or reply.find("data") or reply.find("results")
    if not isinstance(items, list):
        return []
    return sorted(items, key=lambda item: index if isinstance(index := dig(item, "index"), int) else 0)


def succeeded(reply: HttpReply) -> bool:
    return reply.status == 200 and bool(results(reply)) and not reply.find("error")


def describe_failure(reply: HttpReply) -> str:
    return "HTTP 200 with no result" if reply.status == 200 else f"HTTP {reply.status}"


def numbers(reply: HttpReply) -> list[float]:
    """Every vector element or score in the reply."""

    def flatten(value: Any) -> Iterator[float]:
        if isinstance(value, list):
            for element in value:
                yield from flatten(element)
        elif isinstance(value, int | float):
            yield value

    members = ("embedding", "data", "probs", "score", "relevance_score")
    return list(flatten([dig(item, member) for item in results(reply) for member in members]))


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    """The largest difference, as a fraction of the largest value."""
    if len(first) != len(second):
        return 1.0
    scale = max(map(abs, [*first, *second]), default=0)
    return max(abs(x - y) for x, y in zip(first, second, strict=True)) / scale if scale else 0.0


async def discover(
    endpoint: AuditedServer, models: Sequence[str]
) -> tuple[list[Target], list[tuple[Target, str]]]:
    """The targets that both keys can use, and those that seem to exist but can't be audited, with why."""
    listed = await _list_models(endpoint, required=not models)
    if not models and len(listed) > MAX_MODELS:
        raise SetupError(f"the endpoint lists {len(listed)} models; choose among them with --model")
    usable, unusable = [], []
    for model in dict.fromkeys(models or listed):
        statuses = set()
        for kind, paths in ROUTES:
            for path in paths:
                target, reply = await _try(Target(endpoint, kind, path, model, listed.get(model)))
                statuses.add(reply.status)
                if succeeded(reply):
                    if succeeded(second := await target.send(endpoint.b, random_text(4))):
                        usable.append(target)
                    else:
                        _require_accepted(endpoint.b, {second.status})
                        unusable.append((target, f"Key B got {describe_failure(second)}."))
                    break
                if reply.status >= 500 and reply.status != 501:
                    unusable.append((target, f"Key A got {describe_failure(reply)}."))
                    break
        if models and not any(target.model == model for target in usable):
            _require_accepted(endpoint.a, statuses)
            seen = ", ".join(map(str, sorted(statuses)))
            raise SetupError(f"no route serves {model!r} to both keys (key A got HTTP {seen}); check --model")
        if not any(target.model == model for target in (*usable, *(failed for failed, _ in unusable))):
            seen = ", ".join(map(str, sorted(statuses)))
            first = Target(endpoint, ROUTES[0][0], ROUTES[0][1][0], model, None)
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
        # Some refusals quote the whole request, so drop one at a time, and the salt last.
        return await _try(replace(target, refused_fields=target.refused_fields | {named[0]}))
    return target, reply


async def _list_models(endpoint: AuditedServer, *, required: bool) -> dict[str, int | None]:
    reply = await endpoint.request(endpoint.a, "/v1/models")
    _require_accepted(endpoint.a, {reply.status})
    entries = reply.find("data") if reply.status == 200 else None
    listed = {}
    for entry in entries if isinstance(entries, list) else []:
        limits = (dig(entry, "max_model_len"), dig(entry, "context_length"), dig(entry, "meta", "n_ctx"))
        if isinstance(name := dig(entry, "id"), str):
            listed[name] = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if required and not listed:
        raise SetupError(
            f"/v1/models lists no model (HTTP {reply.status}); check the URL and key A, or give --model"
        )
    return listed


def _require_accepted(party: Party, statuses: set[int]) -> None:
    if 401 in statuses:
        raise SetupError(
            f"the endpoint refused key {party.name} (HTTP 401); check --key-{party.name.lower()}"
        )
