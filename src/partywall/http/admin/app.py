"""The admin port: its credential, and which of the API, the metrics and the console answers."""

import asyncio
import base64
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import orjson
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from partywall.core.errors import ClientDisconnect, InvalidRequest, Unauthenticated, Unavailable
from partywall.http.admin.console import Console, is_console
from partywall.http.admin.desk import Desk
from partywall.http.admin.failures import as_shown, status_for_operators
from partywall.http.admin.metrics import Collector
from partywall.http.admin.routes import CREATING_ROUTES, STORE_ROUTES, AdminRequest
from partywall.http.admin.routing import body_limit, find_route
from partywall.http.transport.body import inflate, is_compressed, read_body
from partywall.http.transport.credentials import api_key
from partywall.http.transport.errors import error_response
from partywall.http.transport.json_response import JSONResponse
from partywall.serving.replicas import describe_replicas, drain_replica
from partywall.tenancy.directory import Directory
from partywall.tenancy.keys import Key

ROUTES: dict[str, Collection[str]] = {
    "/metrics": ["GET"],
    "/admin/reload": ["POST"],
    "/admin/replicas": ["GET"],
    "/admin/replicas/drain": ["POST"],
    "/admin/replicas/resume": ["POST"],
    **STORE_ROUTES,
}


class Admin:
    """The application on the admin port."""

    def __init__(self, directory: Directory, desk_for: Callable[[Key], Desk]) -> None:
        self._directory = directory
        self._desk_for = desk_for
        self._console = Console()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            desk = self._desk_for(await self._authenticate(request))
            answer = self._console.answer if is_console(scope["path"]) else _answer
            response = await answer(request, desk)
        except ClientDisconnect:
            return
        except asyncio.CancelledError:  # as a slow reload is, when the process ends
            response = _failure(Unavailable("The server is shutting down.", code="shutting_down"))
        except Exception as error:
            response = _failure(error)
        response.headers["cache-control"] = "no-store"
        response.headers["x-content-type-options"] = "nosniff"
        await response(scope, receive, send)

    async def _authenticate(self, request: Request) -> Key:
        # A browser sends a saved password even with another site's form. So one is good only for reading,
        # and for the console, whose own forms prove where they come from.
        scheme, _, pair = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() == "basic" and (request.method == "GET" or is_console(request.scope["path"])):
                key = base64.b64decode(pair).decode().partition(":")[2].strip()
            else:
                key = api_key(request.headers)
        except (ValueError, Unauthenticated):
            message = (
                "Send a key from `partywall key add --admin` or `--viewer`, as `Authorization: Bearer KEY`."
            )
            raise Unauthenticated(f"{message} In a browser, give it as the password.") from None
        await self._directory.catch_up()  # so that a revoked key can't make itself a successor
        return self._directory.authenticate_operator(key)


async def _answer(request: Request, desk: Desk) -> Response:
    route, name = find_route(ROUTES, request.scope["path"], request.method)
    reads = request.method == "GET"
    if not reads:
        desk.refuse_viewers()
    fields = dict(request.query_params) if reads else await _fields(request, body_limit(route))
    asked = AdminRequest(name, fields, desk.endpoints)
    if route == "/metrics":
        return await _metrics(desk)
    if route == "/admin/reload":
        asked.named()
        return JSONResponse(asdict(await desk.reload()))
    if route not in STORE_ROUTES:
        if not reads:
            drain_replica(desk.catalog, _url(fields), route.endswith("/drain"))
        return JSONResponse({"data": describe_replicas(desk.catalog)})

    result = await asyncio.to_thread(STORE_ROUTES[route][request.method], desk.operations, asked)
    if not reads:
        await desk.tenancy.directory.catch_up()  # on this server, a change holds once it is answered
    if isinstance(result, Response):
        return result
    return JSONResponse(result, 201 if request.method == "POST" and route in CREATING_ROUTES else 200)


async def _metrics(desk: Desk) -> Response:
    collector = Collector(
        await desk.snapshot(), desk.tenancy.traffic.histograms, desk.operations, desk.reloader
    )
    text = await asyncio.to_thread(generate_latest, collector)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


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
    shown = as_shown(error)
    response = error_response(shown)
    response.status_code = status_for_operators(shown)
    if isinstance(shown, Unauthenticated):
        response.headers.append("www-authenticate", 'Basic realm="partywall: a key is the password"')
    return response
