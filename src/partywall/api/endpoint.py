"""How a route is declared."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from partywall.api.exchange import Exchange
from partywall.api.gate import Gate
from partywall.api.served import Catalog
from partywall.api.wire import ModelRequest, parse


@dataclass(frozen=True, slots=True)
class Call:
    """What a handler works with."""

    exchange: Exchange
    catalog: Catalog
    gate: Gate


@dataclass(frozen=True)
class Endpoint:
    """A POST of `wire`. With none, a GET, whose handler gets the path's parameters."""

    path: str
    handler: Callable[[Call, Any], Awaitable[Response]]
    wire: type[ModelRequest] | None = None

    @property
    def method(self) -> str:
        return "POST" if self.wire else "GET"


@dataclass(frozen=True)
class BoundEndpoint:
    """An endpoint as an ASGI application."""

    endpoint: Endpoint
    catalog: Catalog
    gate: Gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["exchange"]
        request = scope["path_params"]
        if wire := self.endpoint.wire:
            request = await exchange.offload(lambda: parse(exchange.body, wire))
            exchange.echo_label(request.request_id)
        response = await self.endpoint.handler(Call(exchange, self.catalog, self.gate), request)
        await response(scope, receive, send)
