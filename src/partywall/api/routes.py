"""Every route of the tenants' port."""

from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from partywall.api import status, tokenize
from partywall.api.endpoint import BoundEndpoint
from partywall.api.gate import Gate
from partywall.api.generation import chat, completions
from partywall.api.openapi import with_document
from partywall.api.pooling import embeddings, scores
from partywall.api.served import Catalog
from partywall.core.errors import NotFound, WrongMethod

_MODULES = (chat, completions, embeddings, scores, tokenize, status)
ENDPOINTS = with_document([endpoint for module in _MODULES for endpoint in module.ENDPOINTS])


class Routes:
    """Unlike Starlette's router, it raises our errors, so that a 404 and a 405 are JSON like the rest."""

    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._routes = [
            Route(endpoint.path, BoundEndpoint(endpoint, catalog, gate), methods=[endpoint.method])
            for endpoint in ENDPOINTS
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in self._routes:
            match, details = route.matches(scope)
            if match == Match.FULL:
                return await route.app({**scope, **details}, receive, send)
            if match == Match.PARTIAL:
                allowed = scope["exchange"].headers["allow"] = ", ".join(sorted(route.methods or ()))
                raise WrongMethod(f"This route takes {allowed}.")
        raise NotFound("There is no such route.")
