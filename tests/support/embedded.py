"""Drives the embedded backend in process."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from hashlib import sha256
from typing import get_args

import numpy as np

from partywall.backends import Backends
from partywall.config.disk import DiskCacheConfig
from partywall.config.models import ModelConfig, Quantization
from partywall.core.admission import admit
from partywall.core.jobs import Delta, Generation, Sampling, TokenPrompt
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.core.tokens import Tokens
from partywall.serving.loading import load_model

TENANTS = [TenantPolicy("a"), TenantPolicy("b")]
ARITHMETICS = [{}, {"kv_cache_dtype": "float32"}, *({"quantize": name} for name in get_args(Quantization))]


def scope_of(tenant, **narrowing):
    policy = TenantPolicy(tenant) if isinstance(tenant, str) else tenant
    secret = sha256(policy.name.encode()).digest()
    return derive_scope(policy, secret, epoch=0, model="test", narrowing=Narrowing(**narrowing))


@asynccontextmanager
async def embedded(source, threads=2, *, disk=None, disk_size="64MiB", tenants=TENANTS, **settings):
    """`disk` is the folder of a disk tier."""
    disk_cache = DiskCacheConfig(path=disk, size=disk_size) if disk else None
    with closing(Backends(None, threads, None, disk_cache)) as backends:
        model = load_model(ModelConfig(source=str(source), **settings), backends)
        backend = model.backend
        await backend.start()
        await backend.set_tenants(tenants)
        await backend.set_prefixes([prefix.encode() for prefix in model.prefixes])
        yield backend
        await backend.close()


@dataclass
class Result:
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    text: str = ""
    cached: int = field(default=0, compare=False)

    @property
    def ids(self):
        return [logprob.token_id for logprob in self.logprobs]


async def generate(backend, ids, max_tokens=4, scope="a", prompt_logprobs=False, n=1, **sampling):
    """With `n`, the result has one choice after another."""
    job = Generation(
        scope_of(scope) if isinstance(scope, str) else scope,
        (TokenPrompt(Tokens.from_ids(ids), max_tokens),),
        Sampling(**{"temperature": 0, "ignore_eos": True, **sampling}),
        n=n,
        logprobs=5,
        prompt_logprobs=prompt_logprobs,
    )
    events = [event async for event in backend.generate(admit(job, backend.capacity))]
    events.sort(key=lambda event: event.choice)
    result = Result(cached=events[0].usage.cached_tokens)
    for event in events:
        if isinstance(event, Delta):
            result.logprobs += event.logprobs
            result.prompt_logprobs += event.prompt_logprobs
            result.text += event.text
    return result


def count_computed(backend):
    """A counter, by tenant, of the tokens that go through the model from now on."""
    computed = Counter()
    scheduler = backend.lane.scheduler
    plan = scheduler.plan

    def counting(now):
        works = plan(now)
        for work in works:
            computed[work.sequence.claim.tenant.name] += work.count
        return works

    scheduler.plan = counting
    return computed


def spoil_token(network, token):
    """Its embedding becomes NaN."""
    embed = network._embed
    network._embed = lambda tokens: np.where(tokens.ids[:, None] == token, np.nan, embed(tokens))


async def until(backend, condition):
    """The backend's load, once it meets the condition."""
    async with asyncio.timeout(30):
        while True:
            if condition(load := await backend.load()):
                return load
            await asyncio.sleep(0.001)
