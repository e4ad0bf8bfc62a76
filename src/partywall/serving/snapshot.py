"""A copy of the server's state, taken on the event loop so that a thread can render it."""

import asyncio
import time
from collections import Counter
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from partywall.config.models import ModelConfig
from partywall.core.backend import Load, Verified
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.replicas import describe_replicas
from partywall.tenancy.service import Tenancy
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.traffic import Served


@dataclass(frozen=True, slots=True)
class ModelState:
    config: ModelConfig
    ready: bool
    promises: frozenset[str]
    verified_at: float | None  # of the tests that its promises rest on, if it runs elsewhere
    seen_at: float
    load: Load


@dataclass(frozen=True, slots=True)
class Snapshot:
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
        # Together, since each waits for the engine's step to end.
        models = await asyncio.gather(*map(_state_of, catalog))
        traffic = tenancy.traffic
        return cls(
            {model.config.name: model for model in models},
            describe_replicas(catalog),
            [tenant for tenant in tenancy.directory.tenants.values() if tenant.status != "erased"],
            {key: copy(served) for key, served in traffic.served.items()},
            traffic.refusals.copy(),
            traffic.alerts.copy(),
            tenancy.limiter.queued(),
            tenancy.health.ok,
            tenancy.journal.unwritten,
        )


async def _state_of(model: ServedModel) -> ModelState:
    backend = model.backend
    return ModelState(
        config=model.config,
        ready=backend.ready,
        promises=backend.promises,
        verified_at=backend.verified_at if isinstance(backend, Verified) else None,
        seen_at=time.time(),
        load=await backend.load(),
    )
