"""What a server says of itself: its models, its health, and its OpenAPI document."""

import asyncio
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.errors import Unavailable
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import JSONResponse
from partywall.serving.catalog import ServedModel, Task
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    task: Task
    max_model_len: int


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Health(TypedDict):
    status: Literal["ok"]


async def list_models(serving: Serving, context: RequestContext, _: object) -> Response:
    """The models that this key may use."""
    models = serving.catalog.visible(context.caller)
    return JSONResponse({"object": "list", "data": [_describe(model) for model in models]})


async def show_model(serving: Serving, context: RequestContext, path: dict[str, str]) -> Response:
    """One model."""
    name = path["model"]
    is_exact = any(model.name == name for model in serving.catalog.visible(context.caller))
    return JSONResponse(
        _describe(serving.catalog.find(context.caller, name if is_exact else name.strip("/")))
    )


async def live(*_: object) -> Response:
    """Whether the process answers."""
    return JSONResponse({"status": "ok"})


async def ready(serving: Serving, *_: object) -> Response:
    """Whether every model can take requests."""
    if not all(model.backend.ready for model in serving.catalog):
        raise Unavailable("A model is not ready.")
    return JSONResponse({"status": "ok"})


def with_document(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """The endpoints, and one more that describes them all."""

    @cache
    def document() -> dict[str, object]:
        from partywall.http.transport.openapi import describe  # late, so that it doesn't delay the start

        return describe(described)

    async def openapi(*_: object) -> Response:
        """This document."""
        return JSONResponse(await asyncio.to_thread(document))

    described = [*endpoints, Endpoint("GET", "/openapi.json", openapi, reply=dict[str, Any])]
    return described


def _describe(model: ServedModel) -> Model:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "partywall",
        "task": model.task,
        "max_model_len": model.limit,
    }


ENDPOINTS = [
    Endpoint("GET", "/v1/models", list_models, reply=Models),
    Endpoint("GET", "/v1/models/{model:path}", show_model, reply=Model),
    Endpoint("GET", "/livez", live, reply=Health, is_open=True),
    Endpoint("GET", "/readyz", ready, reply=Health, is_open=True),
    Endpoint("GET", "/health", ready, reply=Health, is_open=True),
]
