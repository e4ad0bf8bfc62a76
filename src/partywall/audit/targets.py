"""One model on one route, and the requests that the checks send to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from partywall.audit.endpoint import AuditedServer, Interrupted, Party
from partywall.audit.replies import HttpReply, Json, describe_failure, succeeded
from partywall.audit.routes import Carrier, Prompt, Route
from partywall.audit.sharing import SHARED_FRACTION, Reading

REASONING_TOKENS = 16  # OpenAI's reasoning models fail a request that leaves room for fewer


@dataclass(frozen=True)
class Target:
    endpoint: AuditedServer
    route: Route
    path: str
    model: str
    context_tokens: int | None  # as the model list declares it
    shortest_reply: int
    refused_fields: frozenset[str] = frozenset()
    carrier: Carrier = "text"  # where `measure` puts its words

    @property
    def generates(self) -> bool:
        return self.route.limit_field is not None

    @property
    def names_users(self) -> bool:
        return not self.refused_fields & {"user", "metadata"}

    async def send(
        self,
        party: Party,
        prompt: str | Prompt,
        *,
        documents: Sequence[str] = (),
        request_id: str | None = None,
        max_tokens: int = 1,
        **fields: Any,
    ) -> HttpReply:
        """Sends the prompt, the input or the query. Only score and rerank take `documents`."""
        if isinstance(prompt, str):
            prompt = Prompt(prompt)
        if documents:
            prompt = replace(prompt, documents=documents)
        usual = {
            **self.route.body(prompt),
            **self.route.caller(party.user, request_id),
            "cache_salt": party.salt or None,
        }
        accepted = {
            name: value
            for name, value in usual.items()
            if value is not None and name not in self.refused_fields
        }
        body = {"model": self.model, **accepted, **self._limit(max_tokens), **fields}
        return await self.endpoint.request(
            party, self.path, body, request_id, anthropic_headers=self.route.anthropic_headers
        )

    def _limit(self, tokens: int) -> Json:
        if self.route.limit_field is None:
            return {}
        if "max_tokens" in self.refused_fields:
            return {"max_completion_tokens": max(tokens, REASONING_TOKENS)}
        return {self.route.limit_field: max(tokens, self.shortest_reply)}

    async def ask(self, party: Party, prompt: str | Prompt, **options: Any) -> HttpReply:
        """`send`, for a request that has to succeed."""
        reply = await self.send(party, prompt, **options)
        if not succeeded(reply):
            raise Interrupted(f"an ordinary request from key {party.name} got {describe_failure(reply)}")
        return reply

    def lay_out(self, words: list[str], extra: Sequence[str] = ()) -> Prompt:
        """The part of `words` that a twin shares goes in the carrier, and the rest in the message."""
        shared = int(len(words) * SHARED_FRACTION)
        return Prompt(" ".join([*words[shared:], *extra]), words[:shared], self.carrier)

    async def measure(self, party: Party, words: list[str]) -> Reading:
        """The reply is as short as the route allows, so its time is close to that of the first token."""
        return (await self.ask(party, self.lay_out(words))).reading
