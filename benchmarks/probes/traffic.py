"""A request as the monitor sees it, and how a stream of them is replayed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from partywall.core.jobs import Generation, Job, Pooling, TokenPrompt
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens
from partywall.tenancy.monitor import Observation, ProbeMonitor


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Sequence[int]]
    max_tokens: int | None = 1  # None: embeddings
    user: str | None = None
    salt: str | None = None
    cover: bool = False  # ordinary traffic that an enumeration hides in; it doesn't count as a probe

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(cache_salt=self.salt, user=self.user)

    def job(self, tenant: str = "acme") -> Job:
        scope = derive_scope(TenantPolicy(tenant), bytes(32), epoch=0, model="m", narrowing=self.narrowing)
        inputs = tuple(Tokens.from_ids(ids) for ids in self.prompts)
        if self.max_tokens is None:
            return Pooling(scope, inputs, "embed")
        return Generation(scope, tuple(TokenPrompt(tokens, self.max_tokens) for tokens in inputs))


Traffic = Callable[[Random], Iterator[Request]]
"""An endless, seeded stream of one tenant's requests."""


def replay(
    monitor: ProbeMonitor, requests: Iterable[Request], gap: float = 0.1, tenant: str = "acme"
) -> Iterator[tuple[Request, Observation]]:
    for index, request in enumerate(requests):
        yield request, monitor.observe(request.job(tenant), request.narrowing, index * gap)
