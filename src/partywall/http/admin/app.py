"""The admin port's routes and its credential."""

import asyncio
import base64
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import orjson
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from partywall.core.errors import (
    ClientDisconnect,
    Forbidden,
    InvalidRequest,
    NotFound,
    SetupError,
    Unauthenticated,
    Unavailable,
    WrongMethod,
)
from partywall.http.admin import page
from partywall.http.admin.metrics import Collector
from partywall.http.admin.routes import CREATING_ROUTES, STORE_ROUTES, AdminRequest
from partywall.http.transport.body import inflate, is_compressed, read_body
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.errors import error_response, presentable
from partywall.http.transport.front import api_key
from partywall.http.transport.json_response import JSONResponse
from partywall.serving.catalog import Catalog
from partywall.serving.operations import Operations
from partywall.serving.replicas import describe_replicas, drain_replica
from partywall.serving.snapshot import Snapshot
from partywall.serving.upkeep import Upkeep
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.keys import Key
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Conflict

MAX_BODY_BYTES = 2**20
MAX_PREFIX_BODY_BYTES = 16 * 2**20  # it may hold a tenant's whole request

ROUTES: dict[str, Collection[str]] = {
    "/": ["GET"],
    "/metrics": ["GET"],
    "/admin/replicas": ["GET"],
    "/admin/replicas/drain": ["POST"],
    "/admin/replicas/resume": ["POST"],
    **STORE_ROUTES,
}
_PATTERNS = {route: compile_path(route)[0] for route in ROUTES}


class Admin:
    """The application on the admin port."""

    def __init__(
        self, tenancy: Tenancy, catalog: Catalog, upkeep: Upkeep, endpoints: Sequence[Endpoint]
    ) -> None:
        """`endpoints` are the tenants', which read a request that is to be explained."""
        self._tenancy = tenancy
        self._catalog = catalog
        self._upkeep = upkeep
        self._endpoints = endpoints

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
                key = api_key(request.headers)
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
        limit = MAX_PREFIX_BODY_BYTES if route.startswith("/admin/prefixes") else MAX_BODY_BYTES
        fields = dict(request.query_params) if reads else await _fields(request, limit)
        rulers = {model: keeper.ruler for model, keeper in self._upkeep.keepers().items()}
        operations = Operations(
            self._tenancy.store.acting_as(key.id), [model.config for model in self._catalog], rulers
        )
        if route in ("/", "/metrics"):
            state = await Snapshot.take(self._tenancy, self._catalog)
            if route == "/":
                return await asyncio.to_thread(self._page, state, operations)
            return await asyncio.to_thread(self._metrics, state)
        if route not in STORE_ROUTES:
            if not reads:
                drain_replica(self._catalog, _url(fields), route.endswith("/drain"))
            return JSONResponse({"data": describe_replicas(self._catalog)})

        result = await asyncio.to_thread(
            STORE_ROUTES[route][request.method], operations, AdminRequest(name, fields, self._endpoints)
        )
        if not reads:
            await self._tenancy.directory.catch_up()  # on this server, a change holds once it is answered
        return JSONResponse(result, 201 if request.method == "POST" and route in CREATING_ROUTES else 200)

    def _page(self, state: Snapshot, operations: Operations) -> Response:
        alerts = None
        with suppress(StoreUnavailable):
            alerts = operations.alerts(None, since=None, limit=page.MAX_ALERTS)
        return HTMLResponse(
            page.render_page(state, alerts), headers={"content-security-policy": page.CONTENT_POLICY}
        )

    def _metrics(self, state: Snapshot) -> Response:
        text = generate_latest(Collector(state, self._tenancy.traffic.histograms))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _route(path: str, method: str) -> tuple[str, str]:
    """The route, and the name in the path."""
    allowed: list[str] = []
    for route, pattern in _PATTERNS.items():
        if match := pattern.match(path):  # two do for a prefix that is named explain
            if method in ROUTES[route]:
                return route, match.groupdict().get("name", "")
            allowed += ROUTES[route]
    if allowed:
        raise WrongMethod(f"This route takes {', '.join(allowed)}.")
    raise NotFound("There is no such route.")


async def _fields(request: Request, limit: int) -> dict[str, Any]:
    if request.query_params:
        raise InvalidRequest("Send the fields of a change as a JSON body, not in the query.")
    body = await read_body(request.headers, request.receive, limit)
    if body and is_compressed(request.headers):
        body = inflate(body, limit)
    with suppress(orjson.JSONDecodeError):
        fields = orjson.loads(body or b"{}")
        if isinstance(fields, dict):
            return fields
    raise InvalidRequest("The body must be a JSON object.")


def _url(fields: dict[str, Any]) -> str:
    if fields.keys() != {"url"}:
        raise InvalidRequest("Send the replica's url, and nothing else.", param="url")
    return str(fields["url"])


def _failure(error: Exception) -> Response:
    if isinstance(error, StoreUnavailable):  # the operator may be told why
        error = Unavailable(str(error), code=error.code)
    elif isinstance(error, SetupError):  # as when another gateway's model can't be loaded here
        error = InvalidRequest(str(error), code=error.code)
    response = error_response(presentable(error))
    if isinstance(error, Conflict):
        response.status_code = 409
    elif isinstance(error, Unauthenticated):
        response.headers.append("www-authenticate", 'Basic realm="partywall: a key is the password"')
    return response
