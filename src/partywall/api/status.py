"""/v1/models, and the probes that need no key."""

from typing import Any

from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.responses import JSONResponse
from partywall.api.served import ServedModel
from partywall.core.errors import Unavailable


async def list_models(call: Call, _: object) -> Response:
    """The models that this key may use."""
    models = call.catalog.visible(call.exchange.caller)
    return JSONResponse({"object": "list", "data": [_describe(model) for model in models]})


async def show_model(call: Call, path: dict[str, str]) -> Response:
    """One model."""
    return JSONResponse(_describe(call.catalog.find(call.exchange.caller, path["model"])))


async def live(call: Call, _: object) -> Response:
    """Whether the process answers."""
    return JSONResponse({"status": "ok"})


async def ready(call: Call, _: object) -> Response:
    """Whether every model can take requests."""
    if not all(model.backend.ready for model in call.catalog.models.values()):
        raise Unavailable("A model is not ready.")
    return JSONResponse({"status": "ok"})


def _describe(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "partywall",
        "task": model.task,
        "max_model_len": model.limit,
    }


ENDPOINTS = [
    Endpoint("/v1/models", list_models),
    Endpoint("/v1/models/{model:path}", show_model),
    Endpoint("/livez", live),
    Endpoint("/readyz", ready),
    Endpoint("/health", ready),
]
