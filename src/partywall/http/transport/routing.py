"""Finds a request's endpoint, reads the request for it, and runs it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from partywall.core.errors import InvalidRequest, NotFound, Refusal, WrongMethod
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.errors import OPENAI_ERRORS, ErrorFormat
from partywall.http.transport.exchange import Exchange
from partywall.http.transport.parsing import drop_fields, read_object, validate
from partywall.http.transport.wire import Wire
from partywall.serving.catalog import HostedChat, ServedModel
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving

MAX_SHOWN_PATH = 100


class Routes:
    """Unlike Starlette's router, it raises our errors, so that a 404 and a 405 are JSON like the rest."""

    def __init__(self, endpoints: Sequence[Endpoint], serving: Serving) -> None:
        self._serving = serving
        self._by_path: dict[str, dict[str, Endpoint]] = {}
        for endpoint in endpoints:
            for method in ("GET", "HEAD") if endpoint.method == "GET" else (endpoint.method,):
                self._by_path.setdefault(endpoint.path, {})[method] = endpoint
        self._patterns = {path: compile_path(path)[0] for path in self._by_path if "{" in path}
        self._shown_paths = [endpoint.shown_path for endpoint in endpoints]
        self._formats = {each.path: each.errors for each in endpoints if each.errors is not OPENAI_ERRORS}
        self._open = {each.path: each for each in endpoints if each.is_open}

    def open_endpoint(self, path: str) -> Endpoint | None:
        return self._open.get(_tidy(path))

    def error_format(self, path: str) -> ErrorFormat:
        """Known before the key is, and also for a wrong path with a protocol's own in it."""
        tidy = _tidy(path)
        return next((errors for known, errors in self._formats.items() if known in tidy), OPENAI_ERRORS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["exchange"]
        endpoints, parameters = self._match(scope["path"])
        if (endpoint := endpoints.get(scope["method"])) is None:
            allowed = exchange.headers["allow"] = ", ".join(sorted(endpoints))
            route = next(iter(endpoints.values())).shown_path
            raise WrongMethod(f"The route {route} takes {allowed}.")
        exchange.operation = endpoint.operation
        if endpoint.method != "POST":
            parameters = _query(scope["query_string"]) | parameters
        if exchange.context and endpoint.request:
            try:
                request = await self._read(exchange, exchange.context, endpoint, endpoint.request, parameters)
                response = await endpoint.handler(self._serving, exchange.context, request)
            except InvalidRequest as error:
                raise exchange.context.fields.with_refusals(error) from None
        else:
            response = await endpoint.handler(self._serving, exchange.context, parameters)
        await response(scope, receive, send)

    def _match(self, path: str) -> tuple[Mapping[str, Endpoint], dict[str, Any]]:
        tidy = _tidy(path)
        if tidy in self._by_path and tidy not in self._patterns:
            return self._by_path[tidy], {}
        for spelling in (path, tidy):  # a model's name may be a folder's, with any slashes
            for route, pattern in self._patterns.items():
                if match := pattern.match(spelling):
                    return self._by_path[route], match.groupdict()
        shown = quote(path, errors="replace")[:MAX_SHOWN_PATH]
        (nearest,) = get_close_matches(shown, self._shown_paths, n=1, cutoff=0)
        raise NotFound(f"There is no route {shown}. The nearest is {nearest}.")

    async def _read(
        self,
        exchange: Exchange,
        context: RequestContext,
        endpoint: Endpoint,
        wire: type[Wire],
        parameters: dict[str, Any],
    ) -> Wire:
        if endpoint.method != "POST":
            request = validate(parameters, wire, context)
            context.fields.raise_refusals()  # since it won't come to the gate
            return request

        def read() -> Wire:
            members = read_object(exchange.body)
            for name, value in parameters.items():
                if members.get(name) not in (None, value):
                    raise InvalidRequest(f"The path and the body differ in their {name}.", param=name)
                members[name] = value
            if model := self._model_of(context, endpoint, members.get("model")):
                exchange.model = model.name
                drop_fields(members, model.config.ignore_fields, context.fields)
                context.fields.takes_images = isinstance(model, HostedChat)
            return validate(members, wire, context)

        request = await context.offload(read)
        exchange.echo_label(getattr(request, "request_id", None))
        return request

    def _model_of(self, context: RequestContext, endpoint: Endpoint, name: Any) -> ServedModel | None:
        if name is None or isinstance(name, str):
            with suppress(Refusal):  # which the handler will meet again
                return self._serving.catalog.find(context.caller, name, endpoint.tasks)
        return None


def _query(text: bytes) -> dict[str, Any]:
    """A name with several values has them in a list, so that ?user=a&user=b is not taken for one user."""
    values: dict[str, list[str]] = {}
    for name, value in QueryParams(text).multi_items():
        values.setdefault(name, []).append(value)
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}


def _tidy(path: str) -> str:
    """A base URL often ends in a slash, and a client adds another."""
    return re.sub("//+", "/", path).removesuffix("/")
