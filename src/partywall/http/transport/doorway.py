"""What answers on the tenants' port: at first only that the process lives, and then the server."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.core.errors import Unavailable
from partywall.http.transport.errors import error_response
from partywall.http.transport.json_response import JSONResponse


class Doorway:
    def __init__(self) -> None:
        self._app: ASGIApp = _starting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def open(self, app: ASGIApp, origins: Sequence[str]) -> None:
        """Pages of these origins may call it. No cookie is a credential here, so none is allowed."""
        self._app = app
        if origins:
            self._app = CORSMiddleware(
                app,
                allow_origins=frozenset(origins),
                allow_methods=("GET", "POST", "DELETE"),
                allow_headers=["*"],
                expose_headers=["*"],
            )


async def _starting(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"].strip("/") == "livez":
        response = JSONResponse({"status": "ok"})
        await response(scope, receive, send)
    else:
        error = Unavailable("The server is starting. Try again shortly.", code="starting")
        await error_response(error)(scope, receive, send)
