"""The replicas of models that have an upstream. They are this process's own, and live on its event loop."""

from typing import Any

from partywall.core.backend import Replicated
from partywall.core.errors import NotFound
from partywall.serving.catalog import Catalog


def describe_replicas(catalog: Catalog) -> list[dict[str, Any]]:
    return [
        {"model": model.name, **replica}
        for model in catalog
        if isinstance(model.backend, Replicated)
        for replica in model.backend.describe_replicas()
    ]


def drain_replica(catalog: Catalog, url: str, draining: bool) -> None:
    if not any(replica["url"] == url for replica in describe_replicas(catalog)):
        raise NotFound("There is no such replica. GET /admin/replicas lists them.", param="url")
    for model in catalog:
        if isinstance(model.backend, Replicated):
            model.backend.drain(url, draining)
