"""The admin port's routes and its credential."""

import asyncio
import base64
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import orjson
from prometheus_client import generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from partywall.api.admin import page
from partywall.api.admin.metrics import Collector
from partywall.api.admin.operations import OPERATIONS, Call
from partywall.api.admin.replicas import Replicas
from partywall.api.admin.snapshot import Snapshot
from partywall.api.errors import error_response, presentable
from partywall.api.middleware import bearer, read_body
from partywall.api.responses import JSONResponse
from partywall.api.served import ServedModel
from partywall.core.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    Unauthenticated,
    Unavailable,
    WrongMethod,
)
from partywall.tenancy.alerts import read_alerts
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.keys import Key
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Conflict

MAX_BODY_BYTES = 2**20

ROUTES: dict[str, Collection[str]] = {
    "/": ["GET"],
    "/metrics": ["GET"],
    "/admin/replicas": ["GET"],
    "/admin/replicas/drain": ["POST"],
    "/admin/replicas/resume": ["POST"],
    **OPERATIONS,
}
_PATTERNS = {route: compile_path(route)[0] for route in ROUTES}


class Admin:
    def __init__(self, tenancy: Tenancy, models: Sequence[ServedModel]) -> None:
        self._tenancy = tenancy
        self._configs = [model.config for model in models]
        self._backends = {model.name: model.backend for model in models}
        self._replicas = Replicas(models)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._answer(request, await self._authenticate(request))
        except ClientDisconnect:
            return
        except Exception as error:
            response = _failure(error)
        response.headers["cache-control"] = "no-store"
        response.headers["x-content-type-options"] = "nosniff"
        await response(scope, receive, send)

    async def _authenticate(self, request: Request) -> Key:
        # A browser sends a saved password even with another site's form, so one is good only for reading.
        scheme, _, pair = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() == "basic" and request.method == "GET":
                key = base64.b64decode(pair).decode().partition(":")[2].strip()
            else:
                key = bearer(request.headers)
        except (ValueError, Unauthenticated):
            message = (
                "Send a key from `partywall key add --admin` or `--viewer`, as `Authorization: Bearer KEY`."
            )
            raise Unauthenticated(f"{message} In a browser, give it as the password.") from None
        directory = self._tenancy.directory
        await directory.catch_up()  # so that a revoked key can't make itself a successor
        return directory.authenticate_operator(key)

    async def _answer(self, request: Request, key: Key) -> Response:
        route, name = _route(request.scope["path"], request.method)
        reads = request.method == "GET"
        if not reads and key.kind != "admin":
            raise Forbidden("A viewer key only reads.")
        fields = dict(request.query_params) if reads else await _fields(request)
        if route in ("/", "/metrics"):
            state = await Snapshot.take(self._tenancy, self._backends, self._replicas.describe())
            return await asyncio.to_thread(self._page if route == "/" else self._metrics, state)
        if route not in OPERATIONS:
            if not reads:
                self._replicas.drain(fields, route.endswith("/drain"))
            return JSONResponse({"data": self._replicas.describe()})

        call = Call(self._tenancy.store.acting_as(key.id), name, fields, self._configs)
        result = await asyncio.to_thread(OPERATIONS[route][request.method], call)
        if not reads:
            await self._tenancy.directory.catch_up()  # on this server, a change holds once it is answered
        return JSONResponse(result, 201 if "key" in result else 200)

    def _page(self, state: Snapshot) -> Response:
        alerts = None
        with suppress(StoreUnavailable):
            alerts = read_alerts(self._tenancy.store, limit=page.MAX_ALERTS)
        return HTMLResponse(
            page.render_page(state, alerts), headers={"content-security-policy": page.CONTENT_POLICY}
        )

    def _metrics(self, state: Snapshot) -> Response:
        text = generate_latest(Collector(state, self._tenancy.traffic.histograms))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _route(path: str, method: str) -> tuple[str, str]:
    """The route, and the name in the path."""
    for route, pattern in _PATTERNS.items():
        if match := pattern.match(path):
            if method not in ROUTES[route]:
                raise WrongMethod(f"This route takes {', '.join(ROUTES[route])}.")
            return route, match.groupdict().get("name", "")
    raise NotFound("There is no such route.")


async def _fields(request: Request) -> dict[str, Any]:
    if request.query_params:
        raise InvalidRequest("Send the fields of a change as a JSON body, not in the query.")
    with suppress(orjson.JSONDecodeError):
        fields = orjson.loads(await read_body(request.headers, request.receive, MAX_BODY_BYTES) or b"{}")
        if isinstance(fields, dict):
            return fields
    raise InvalidRequest("The body must be a JSON object.")


def _failure(error: Exception) -> Response:
    if isinstance(error, StoreUnavailable):  # the operator may be told why
        error = Unavailable(str(error), code=error.code)
    response = error_response(presentable(error))
    if isinstance(error, Conflict):
        response.status_code = 409
    elif isinstance(error, Unauthenticated):
        response.headers.append("www-authenticate", 'Basic realm="partywall: a key is the password"')
    return response
