"""Puts together the backend of a model that has an `upstream`."""

from collections.abc import Callable

from partywall.config.models import ModelConfig
from partywall.config.upstream import UpstreamConfig
from partywall.core.admission import DEFAULT_MAX_QUEUE, Capacity
from partywall.core.declaration import Signer
from partywall.core.errors import SetupError
from partywall.link import Link, bearer, read_api_key
from partywall.tenancy.leases import Leases
from partywall.tenancy.store import Store
from partywall.text.tokenizer import Tokenizer
from partywall.upstream.backend import UpstreamGenerator, UpstreamPooler
from partywall.upstream.dialect import Dialect
from partywall.upstream.driver import Driver
from partywall.upstream.llamacpp import LlamaCpp
from partywall.upstream.probe import Prober, UpstreamTask
from partywall.upstream.replica import Replica
from partywall.upstream.routing import Router
from partywall.upstream.sglang import Sglang
from partywall.upstream.slots import LEASE_TTL
from partywall.upstream.supervisor import Fleet
from partywall.upstream.verification import Verifier
from partywall.upstream.vllm import Vllm

KEEP_ALIVE = 3.0  # the engines close a connection that has been idle for 5 s
MAX_VOCAB_PADDING = 4096


def open_upstream(
    config: ModelConfig,
    *,
    task: UpstreamTask,
    tokenizer: Tokenizer,
    capacity: Capacity,
    is_vocab_size_stated: bool = True,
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
    headers = bearer(read_api_key(upstream.api_key_env))
    keep_alive = KEEP_ALIVE if dialect.keeps_alive else 0
    replicas = [
        Replica(url, Link(url, headers, upstream.read_timeout, keep_alive=keep_alive), upstream.concurrency)
        for url in upstream.urls
    ]
    router = Router(replicas, upstream.spill_over)
    padding = 0 if is_vocab_size_stated else MAX_VOCAB_PADDING
    driver = Driver(dialect, tokenizer, capacity.vocab_size, eos_ids, padding)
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
        signer=Signer.from_environment(upstream.prefix_secret_env),
        alert=alert,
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
