"""The backends themselves: a provider behind its clearance."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from partywall.config.provider import ProviderConfig
from partywall.core.admission import Admitted, Capacity
from partywall.core.backend import Load
from partywall.core.conversation import Conversation, JsonOutput, Message
from partywall.core.errors import InvalidRequest, PartywallError
from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.relay import Bill, MessagePrefix, RelayedChat, RelayedEmbedding
from partywall.provider.account import Account
from partywall.provider.api import refuse_unsupported
from partywall.provider.chat import ChatRelay, ChatSender
from partywall.provider.clearance import Clearance
from partywall.provider.embeddings import Vectors, embed
from partywall.provider.failures import not_verified
from partywall.provider.probe import OverBudget, Prober
from partywall.tenancy.passes import pass_name
from partywall.text.message_prefixes import without_developers

log = logging.getLogger(__name__)


class Hosted:
    """What chat and embeddings have in common."""

    def __init__(
        self, config: ProviderConfig, capacity: Capacity, account: Account, clearance: Clearance
    ) -> None:
        self.capacity = capacity
        self._config = config
        self._account = account
        self._clearance = clearance

    @property
    def ready(self) -> bool:
        return self._clearance.holds

    @property
    def promises(self) -> frozenset[str]:
        return frozenset({"P1", "P5"} if self.ready and self._clearance.keeps_p1 else {"P5"})

    @property
    def verified_at(self) -> float | None:
        return self._clearance.findings.at if self.ready else None

    def describe(self) -> list[str]:
        field = self._config.field
        return [*([f"isolated by the field {field}"] if field else []), *self._clearance.describe()]

    async def start(self) -> None:
        try:
            await self._clearance.start()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._clearance.close()
        await self._account.shut()

    async def erase(self, tenant: str) -> None:
        """Its secret is gone, and with it the only way to its part of the provider's cache."""
        self._account.forget(tenant)

    async def load(self) -> Load:
        return self._account.load

    def _require_clearance(self) -> None:
        if not self.ready:
            raise not_verified()


class HostedEmbeddings(Hosted):
    async def embed(self, admitted: Admitted[RelayedEmbedding], bill: Bill) -> tuple[Vectors, Usage]:
        self._require_clearance()
        return await embed(self._config, self._account, admitted.job, bill)


class HostedChats(Hosted):
    def __init__(self, sender: ChatSender, capacity: Capacity, clearance: Clearance, prober: Prober) -> None:
        super().__init__(sender.config, capacity, sender.account, clearance)
        self._sender = sender
        self._prober = prober
        self._prefixes: Sequence[MessagePrefix] = ()
        self._shared: dict[str, int] = {}  # the tokens of each prefix that a new scope hit

    @property
    def promises(self) -> frozenset[str]:
        is_shared = self._prefixes and all(map(self.shared_tokens, self._prefixes))
        return super().promises | {"P6"} if is_shared and self.ready else super().promises

    def describe(self) -> list[str]:
        marker = "isolated by a marker, which the gateway adds to each prompt, tool and schema"
        images = (
            "each image has a scoped uuid, which only vLLM is known to honour"
            if self._sender.keys_images
            else "its cache of images is outside P1"
        )
        return [*([] if self._config.field else [marker]), *super().describe(), images]

    async def start(self) -> None:
        await super().start()
        self._sender.keys_images = self._clearance.findings.is_vllm or self._config.field == "cache_salt"

    def prepare(self, admitted: Admitted[RelayedChat], fields: FieldReport) -> ChatRelay:
        self._require_clearance()
        job, outcome_of = admitted.job, self._clearance.outcome_of
        output = job.conversation.output_format
        if job.conversation.tools and outcome_of("tools") == "refused":
            refuse_unsupported("tools", fields)
        elif job.conversation.tools and outcome_of("tools") == "not in the prompt":
            fields.ignore("tools")
        if isinstance(output, JsonOutput) and output.schema is not None and outcome_of("schema") == "refused":
            refuse_unsupported("response_format", fields)
        tenant = job.scope.tenant.name
        readable = [each for each in self._prefixes if each.audience is None or tenant in each.audience]
        return self._sender.prepare(job, readable, fields)

    async def set_prefixes(self, prefixes: Sequence[MessagePrefix]) -> None:
        self._prefixes = [_as_sent(prefix) for prefix in prefixes]
        named = {} if self._config.field else {self._name_of(prefix): prefix for prefix in self._prefixes}
        self._shared = {name: count for name, count in self._shared.items() if name in named}
        for name, prefix in named.items():
            if name not in self._shared:
                try:
                    self._shared[name] = await self._clearance.remember(name, partial(self._warm, prefix))
                except OverBudget:
                    log.warning("a shared prefix was not sent to %s: raise verify_tokens", self._config.url)
                except PartywallError as error:
                    log.warning("a shared prefix could not be sent to %s. %s", self._config.url, error)
                    if not isinstance(error, InvalidRequest):
                        return  # in an outage, each of the rest would take all of `start_timeout` too

    def shared_tokens(self, prefix: MessagePrefix) -> int | None:
        if self._config.field:  # which keeps apart all of a prompt
            return 0
        return self._shared.get(self._name_of(_as_sent(prefix)))

    async def _warm(self, prefix: MessagePrefix) -> int:
        """How many tokens of it a new scope finds cached, once another has sent it."""
        is_open = prefix.messages and prefix.messages[-1].role == "user"
        messages = prefix.messages if is_open else [*prefix.messages, Message("user", "Hello.")]
        conversation = Conversation(messages=messages, tools=prefix.tools)
        _, second = [await self._prober.chat(self._sender, None, conversation, [prefix]) for _ in range(2)]
        return second.usage.cached_tokens

    def _name_of(self, prefix: MessagePrefix) -> str:
        return pass_name(self._clearance.name, prefix.messages, prefix.tools)


def _as_sent(prefix: MessagePrefix) -> MessagePrefix:
    return replace(prefix, messages=tuple(without_developers(prefix.messages)))
