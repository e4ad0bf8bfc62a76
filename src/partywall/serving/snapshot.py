"""A copy of the server's state, taken on the event loop so that a thread can render it."""

import asyncio
from collections import Counter
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from partywall.core.backend import Backend, Load
from partywall.serving.catalog import Catalog
from partywall.serving.replicas import describe_replicas
from partywall.tenancy.service import Tenancy
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.traffic import Served


@dataclass(frozen=True, slots=True)
class ModelState:
    ready: bool
    promises: frozenset[str]
    load: Load


@dataclass(frozen=True, slots=True)
class Snapshot:
    since: float
    models: dict[str, ModelState]
    replicas: list[dict[str, Any]]
    tenants: list[Tenant]
    served: dict[tuple[str, str], Served]
    refusals: Counter[tuple[str, str]]
    alerts: Counter[tuple[str, str, str]]
    queued: dict[str, int]
    store_ok: bool
    unwritten: int

    @classmethod
    async def take(cls, tenancy: Tenancy, catalog: Catalog) -> Self:
        backends = {model.name: model.backend for model in catalog}
        # Together, since each waits for the engine's step to end.
        models = await asyncio.gather(*map(_state_of, backends.values()))
        traffic = tenancy.traffic
        return cls(
            traffic.since,
            dict(zip(backends, models, strict=True)),
            describe_replicas(catalog),
            [tenant for tenant in tenancy.directory.tenants.values() if tenant.status != "erased"],
            {key: copy(served) for key, served in traffic.served.items()},
            traffic.refusals.copy(),
            traffic.alerts.copy(),
            tenancy.limiter.queued(),
            tenancy.health.ok,
            tenancy.journal.unwritten,
        )


async def _state_of(backend: Backend) -> ModelState:
    return ModelState(backend.ready, backend.promises, await backend.load())
