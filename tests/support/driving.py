"""Drives an upstream backend as the API does."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import sha256

from partywall.core.admission import admit
from partywall.core.jobs import Delta, Ending, Generation, Pooling, Sampling, TokenPrompt
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1064))
VERDICT = {"type": "object", "properties": {"true": {"type": "boolean"}}, "required": ["true"]}
JUDGEMENT = {
    "model": "chat",
    "messages": [{"role": "user", "content": "Is snow white?"}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}},
    "temperature": 0,
    "max_tokens": 40,
}
KINDS = ["vllm", "sglang", "llama.cpp"]


def scope_of(tenant, salt=None, **policy):
    secret = sha256(tenant.encode()).digest()
    narrowing = Narrowing(cache_salt=salt)
    return derive_scope(TenantPolicy(tenant, **policy), secret, epoch=0, model="m", narrowing=narrowing)


@dataclass
class Reply:
    deltas: list
    ending: Ending

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def cached(self):
        return self.ending.usage.cached_tokens

    @property
    def logprobs(self):
        return [logprob for delta in self.deltas for logprob in delta.logprobs]


def stream(backend, tenant="acme", prompt=PROMPT, max_tokens=32, *, sampling=None, **fields):
    scope = scope_of(tenant) if isinstance(tenant, str) else tenant
    sampling = Sampling(**{"temperature": 0, **(sampling or {})})
    job = Generation(scope, (TokenPrompt(Tokens.from_ids(prompt), max_tokens),), sampling, **fields)
    return aclosing(backend.generate(admit(job, backend.capacity)))


async def ask(*args, **fields):
    async with stream(*args, **fields) as events:
        *deltas, ending = [event async for event in events]
    assert isinstance(ending, Ending)
    assert all(isinstance(delta, Delta) for delta in deltas)
    return Reply(deltas, ending)


async def pool(backend, inputs, task="embed", tenant="acme"):
    inputs = tuple(item if isinstance(item, Tokens) else Tokens.from_ids(item) for item in inputs)
    return await backend.pool(admit(Pooling(scope_of(tenant), inputs, task), backend.capacity))


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
