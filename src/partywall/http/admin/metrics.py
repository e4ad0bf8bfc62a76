"""Prometheus metrics. Where vLLM has the same one, the name after the colon is vLLM's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import PROCESS_COLLECTOR, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from partywall.core.backend import PROMISES
from partywall.serving.operations import Operations
from partywall.serving.reloading import Reloader
from partywall.serving.snapshot import Snapshot
from partywall.tenancy.database import StoreUnavailable

Samples = Iterable[tuple[Sequence[str], float]]

_SERVED = {
    "request_success": ("completed", "Requests that completed."),
    "request_aborted": ("aborted", "Requests that the client or the operator ended early."),
    "request_failed": ("failed", "Requests that were let in and then failed."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "generation_tokens": ("output_tokens", "Output tokens."),
    "prefix_cache_queries": ("cacheable_tokens", "Prompt tokens looked up in the cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the cache."),
    "prefix_cache_writes": ("cache_write_tokens", "Prompt tokens that a provider charged for caching."),
    "cost": ("cost", "What the requests that had a price cost."),
    "cost_with_no_cache": ("cost_with_no_cache", "What they would have cost with no cache."),
}
_LOAD = {
    "num_requests_running": ("running", "Work that the backend is running."),
    "num_requests_waiting": ("waiting", "Work that waits in the backend."),
    "kv_cache_pool_tokens": ("pool", "The size of the KV pool."),
    "kv_cache_pinned_tokens": ("pinned", "Tokens of shared prefixes."),
    "kv_cache_in_use_tokens": ("in_use", "Tokens that running requests hold."),
}


@dataclass(frozen=True, slots=True)
class Collector:
    state: Snapshot
    histograms: Iterable[Histogram]
    operations: Operations
    reloader: Reloader

    def collect(self) -> Iterator[Metric]:
        yield from _traffic(self.state)
        yield from _models(self.state)
        yield from _disks(self.state)
        yield from _budgets(self.state, self.operations)
        for name, meaning, value in (
            ("store_up", "0 while a failing store makes the server refuse requests.", self.state.store_ok),
            ("usage_records_unwritten", "Usage records not yet in the store.", self.state.unwritten),
            (
                "config_reload_failed",
                "1 if the last reload changed nothing, for an error.",
                bool(self.reloader.failure),
            ),
            ("config_needs_restart", "Keys that a reload could not apply.", len(self.reloader.needs_restart)),
        ):
            yield _gauge(name, meaning, [], [((), value)])
        for collector in (*self.histograms, PROCESS_COLLECTOR):
            yield from collector.collect()


def _traffic(state: Snapshot) -> Iterator[Metric]:
    for name, (field, meaning) in _SERVED.items():
        values = {key: float(getattr(served, field)) for key, served in state.served.items()}
        yield _counter(name, meaning, ["tenant", "model_name"], values.items())
    yield _counter(
        "request_refused", "Requests turned away, by error code.", ["tenant", "code"], state.refusals.items()
    )
    yield _counter(
        "alerts",
        "Alerts about tenants, models and the server.",
        ["tenant", "model_name", "kind"],
        state.alerts.items(),
    )
    queued = [((tenant,), length) for tenant, length in state.queued.items()]
    yield _gauge("num_requests_queued", "Requests waiting under a concurrency limit.", ["tenant"], queued)


def _budgets(state: Snapshot, operations: Operations) -> Iterator[Metric]:
    """These alone come from the store, so they are the same on every server, and missing while it is down."""
    balances = {}
    with suppress(StoreUnavailable):
        if state.store_ok and any(tenant.settings.budget is not None for tenant in state.tenants):
            balances = operations.balances(state.tenants)
    for name, field, meaning in (
        ("budget_amount", "budget", "What a tenant may spend in its period."),
        ("budget_used", "used", "What it has spent or reserved of that, on all servers."),
    ):
        values = [((tenant,), float(getattr(balance, field))) for tenant, balance in balances.items()]
        yield _gauge(name, meaning, ["tenant"], values)


def _models(state: Snapshot) -> Iterator[Metric]:
    loads = {name: model.load for name, model in state.models.items()}
    for name, (field, meaning) in _LOAD.items():
        yield _gauge(
            name, meaning, ["model_name"], [((model,), getattr(load, field)) for model, load in loads.items()]
        )
    pauses = [((model,), load.pauses) for model, load in loads.items()]
    yield _counter("num_preemptions", "Sequences paused for another tenant's turn.", ["model_name"], pauses)
    used = [((model,), (load.pinned + load.in_use) / load.pool) for model, load in loads.items() if load.pool]
    yield _gauge(
        "kv_cache_usage_perc",
        "The share of the pool that is pinned or in use, from 0 to 1.",
        ["model_name"],
        used,
    )
    for name, field, meaning in (
        ("kv_cache_retained_tokens", "retained", "Tokens that a tenant has cached."),
        ("kv_cache_allowance_tokens", "allowances", "Tokens that a tenant may keep cached."),
    ):
        yield _gauge(name, meaning, ["tenant", "model_name"], _by_tenant(loads, field))
    ready = [((name,), model.ready) for name, model in state.models.items()]
    yield _gauge("model_ready", "1 while the model takes requests.", ["model_name"], ready)
    serving = [((replica["model"], replica["url"]), replica["serving"]) for replica in state.replicas]
    yield _gauge("replica_serving", "1 while the replica takes requests.", ["model_name", "url"], serving)
    held = [((name, key), key in model.promises) for name, model in state.models.items() for key in PROMISES]
    yield _gauge("promise_holds", "1 while the promise holds for the model.", ["model_name", "promise"], held)


def _disks(state: Snapshot) -> Iterator[Metric]:
    disks = {name: model.load.disk for name, model in state.models.items() if model.load.disk}
    for family, name, field, meaning in (
        (_gauge, "capacity_tokens", "capacity", "The size of the disk cache; 0 while another server has it."),
        (_counter, "restored_tokens", "restored", "Tokens read back from disk."),
        (_counter, "bad_pages", "bad_pages", "Pages that were missing, changed, cut, swapped or stale."),
        (_counter, "failed_writes", "failed_writes", "Pages that could not be written."),
    ):
        values = [((model,), getattr(disk, field)) for model, disk in disks.items()]
        yield family(f"disk_cache_{name}", meaning, ["model_name"], values)
    for name, field, meaning in (
        ("retained_tokens", "retained", "Tokens that a tenant has on disk."),
        ("allowance_tokens", "allowances", "Tokens that a tenant may keep on disk."),
    ):
        yield _gauge(f"disk_cache_{name}", meaning, ["tenant", "model_name"], _by_tenant(disks, field))


def _by_tenant(loads: Mapping[str, object], field: str) -> Samples:
    return [
        ((tenant, model), size)
        for model, load in loads.items()
        for tenant, size in getattr(load, field).items()
    ]


def _counter(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"partywall:{name}", meaning, labels=labels), samples)


def _gauge(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"partywall:{name}", meaning, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, value)
    return family
