"""The requests that verification sends: random words in one part of a request, within a budget of tokens."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from partywall.audit.canaries import random_text
from partywall.config.provider import ProviderConfig
from partywall.core.conversation import Conversation, JsonOutput, Message, Tool
from partywall.core.errors import InvalidRequest, TryLater, UpstreamFault
from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.relay import Bill, MessagePrefix, RelayedChat, RelayedEmbedding, estimate, estimate_texts
from partywall.core.scope import Scope, probe_scope
from partywall.provider.account import Account
from partywall.provider.chat import ChatSender
from partywall.provider.embeddings import embed
from partywall.provider.failures import AccountFault

Channel = Literal["messages", "tools", "schema", "input"]

DESCRIPTION_WORDS = 120  # some providers refuse a description of over 1,024 characters
LEAST_REASONING_TOKENS = 16  # a reasoning model may refuse to be given fewer
RETRY_SECONDS = 0.5


class OverBudget(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Probed:
    seconds: float  # until the first result
    usage: Usage


class Prober:
    def __init__(self, config: ProviderConfig, account: Account, sender: ChatSender | None) -> None:
        """Without a `sender` it asks for embeddings."""
        self.spent = 0  # tokens
        self._config = config
        self._account = account
        self._sender = sender
        self._max_tokens = 1

    @property
    def channels(self) -> list[Channel]:
        """A provider that is never sent a schema has none to leak."""
        if self._sender is None:
            return ["input"]
        return (
            ["messages", "tools", "schema"]
            if self._config.accept_shared_grammar_cache
            else ["messages", "tools"]
        )

    async def greet(self) -> None:
        """Raises if the provider doesn't answer an ordinary request."""
        try:
            await self.send(self.channels[0], None, ["hello"])
        except InvalidRequest:
            self._max_tokens = LEAST_REASONING_TOKENS
            await self.send(self.channels[0], None, ["hello"])

    async def send(self, channel: Channel, scope: Scope | None, words: Sequence[str]) -> Probed:
        """With no `scope`, each attempt has a new one, so that none hits what a failed one left."""
        if self._sender:
            return await self.chat(self._sender, scope, self._conversation(channel, words))
        texts = [" ".join(words)]
        size = estimate_texts(texts)

        async def exchange() -> Probed:
            job = RelayedEmbedding(scope=scope or probe_scope(), texts=texts, size=size)
            began = time.perf_counter()
            _, usage = await embed(self._config, self._account, job, Bill())
            return Probed(time.perf_counter() - began, usage)

        return await self._within_budget(size.likely, exchange)

    async def chat(
        self,
        sender: ChatSender,
        scope: Scope | None,
        conversation: Conversation,
        readable: Sequence[MessagePrefix] = (),
    ) -> Probed:
        size, max_tokens = estimate(conversation), self._max_tokens

        async def exchange() -> Probed:
            job = RelayedChat(
                scope=scope or probe_scope(), conversation=conversation, size=size, max_tokens=max_tokens
            )
            relay, began = sender.prepare(job, readable, FieldReport()), time.perf_counter()
            async with aclosing(relay.events()) as events:
                arrivals = [(time.perf_counter(), relayed.usage) async for relayed in events]
            return Probed(seconds=arrivals[0][0] - began, usage=arrivals[-1][1])

        return await self._within_budget(size.likely + max_tokens, exchange)

    async def _within_budget(self, most: int, exchange: Callable[[], Awaitable[Probed]]) -> Probed:
        """Outlasts a provider that is starting or busy, for as long as `start_timeout`."""
        deadline = time.monotonic() + self._config.start_timeout
        while True:
            if self.spent + most > self._config.verify_tokens:
                raise OverBudget
            self.spent += most  # primes are sent side by side
            try:
                probed = await exchange()
            except (TryLater, UpstreamFault) as error:
                if isinstance(error, TryLater):  # any other failure may have been billed
                    self.spent -= most
                pause = (error.retry_after if isinstance(error, TryLater) else None) or RETRY_SECONDS
                if isinstance(error, AccountFault) or time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(pause)
            else:
                self.spent += probed.usage.prompt_tokens + probed.usage.output_tokens - most
                return probed

    def _conversation(self, channel: Channel, words: Sequence[str]) -> Conversation:
        """It ends in a new question each time, so that only a cache of prefixes can hit."""
        messages = [
            Message("user", " ".join(words) if channel == "messages" else "Hello."),
            Message("assistant", "Hello."),
            Message("user", random_text(3)),
        ]
        if channel == "tools":
            return Conversation(messages=messages, tools=[Tool("note", "Takes a note.", _schema_of(words))])
        if channel == "schema":
            # A cache of compiled schemas has been accepted, and no field keeps it apart. It must not hit.
            ending = [random_text(3)] if self._config.field else []
            return Conversation(messages=messages, output_format=JsonOutput(_schema_of([*words, *ending])))
        return Conversation(messages=messages)


def _schema_of(words: Sequence[str]) -> dict[str, Any]:
    members = {
        f"part{start:05}": {
            "type": "string",
            "description": " ".join(words[start : start + DESCRIPTION_WORDS]),
        }
        for start in range(0, len(words), DESCRIPTION_WORDS)
    }
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
