"""Puts together the backend of a model that has an `upstream`."""

import os
from collections.abc import Callable

from partywall.config.models import ModelConfig
from partywall.config.upstream import UpstreamConfig
from partywall.core.admission import Capacity
from partywall.core.errors import SetupError
from partywall.tenancy.leases import Leases
from partywall.tenancy.store import Store
from partywall.text.tokenizer import Tokenizer
from partywall.upstream.backend import UpstreamGenerator, UpstreamPooler
from partywall.upstream.dialect import Dialect
from partywall.upstream.driver import Driver
from partywall.upstream.link import Link
from partywall.upstream.llamacpp import LlamaCpp
from partywall.upstream.probe import Prober, UpstreamTask
from partywall.upstream.replica import Replica
from partywall.upstream.routing import Router
from partywall.upstream.sglang import Sglang
from partywall.upstream.slots import LEASE_TTL
from partywall.upstream.supervisor import Fleet
from partywall.upstream.verification import Verifier
from partywall.upstream.vllm import Vllm

DEFAULT_MAX_QUEUE = 4096


def open_upstream(
    config: ModelConfig,
    *,
    task: UpstreamTask,
    tokenizer: Tokenizer,
    capacity: Capacity,
    eos_ids: frozenset[int],
    store: Store,
    alert: Callable[[str, str], None],
) -> UpstreamGenerator | UpstreamPooler:
    upstream = config.upstream
    if upstream is None:
        raise ValueError(f"{config.name} has no upstream")
    dialect = _dialect(upstream, tokenizer)
    if task != "generate" and task not in dialect.pooling_tasks:
        raise SetupError(
            f"{config.name}: {upstream.kind} doesn't give this kind of model's own scores; "
            "remove `upstream` to run it on the embedded engine"
        )
    api_key = _api_key(upstream)
    replicas = [
        Replica(
            url,
            Link(url, api_key, upstream.read_timeout, keep_alive=dialect.keeps_alive),
            upstream.concurrency,
        )
        for url in upstream.urls
    ]
    router = Router(replicas, upstream.spill_over)
    driver = Driver(dialect, tokenizer, capacity.vocab_size, eos_ids)
    prober = Prober(driver, router, task)
    generates = task == "generate"
    fleet = Fleet(
        upstream,
        dialect,
        replicas,
        router,
        prober,
        Verifier(driver, prober, task),
        leases=Leases(store, LEASE_TTL) if generates else None,
        may_have_plugin=generates and upstream.kind == "vllm",
        alert=lambda kind, message: alert(kind, f"{config.name}: {message}"),
    )
    backend = UpstreamGenerator if generates else UpstreamPooler
    return backend(config.name, fleet, driver, capacity, config.max_queue or DEFAULT_MAX_QUEUE)


def _dialect(upstream: UpstreamConfig, tokenizer: Tokenizer) -> Dialect:
    match upstream.kind:
        case "vllm":
            return Vllm(tokenizer, upstream.model)
        case "sglang":
            return Sglang()
        case "llama.cpp":
            return LlamaCpp()


def _api_key(upstream: UpstreamConfig) -> str | None:
    if upstream.api_key_env is None:
        return None
    key = os.environ.get(upstream.api_key_env, "").strip()
    # The value isn't quoted: it may be a key that was put there by mistake.
    if not key or not (key.isascii() and key.isprintable()):
        raise SetupError("api_key_env must name an environment variable that holds the upstream's key")
    return key
