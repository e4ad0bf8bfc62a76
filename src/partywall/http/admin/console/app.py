"""Answers the console's requests. Every change is an action, and every action passes the checks here."""

import asyncio
import hmac
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from partywall.core.errors import (
    ClientDisconnect,
    Forbidden,
    InvalidRequest,
    NotFound,
    PartywallError,
    SetupError,
)
from partywall.http.admin.console.actions import ACTIONS, Action
from partywall.http.admin.console.pages import PAGES
from partywall.http.admin.console.rendering import render
from partywall.http.admin.console.visit import Notice, Page, Visit
from partywall.http.admin.desk import Desk
from partywall.http.admin.failures import as_shown, status_for_operators
from partywall.http.admin.routing import body_limit, find_route
from partywall.http.transport.body import read_body
from partywall.tenancy.keys import Key

NOTICE_SECONDS = 60

ROUTES: dict[str, Collection[str]] = {
    route: ["GET"] * (route in PAGES) + ["POST"] * (route in ACTIONS) for route in [*PAGES, *ACTIONS]
}

_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
}


def is_console(path: str) -> bool:
    return path == "/" or path.startswith("/console/")


class Console:
    def __init__(self) -> None:
        # An action ends in a redirect, so that reloading the page doesn't repeat it.
        self._notices: dict[tuple[str, str], Notice] = {}  # by the operator's key id and a ticket

    async def answer(self, request: Request, desk: Desk) -> Response:
        try:
            route, name = find_route(ROUTES, request.scope["path"], request.method)
            if request.method == "GET":
                visit = Visit(desk, name, request.query_params)
                notice = self._notices.pop((desk.key.id, visit.text("notice")), None)
                return await _show(desk, await PAGES[route](visit), notice=notice)
            desk.refuse_viewers()
            visit = Visit(desk, name, await _own_form(request, desk.key, body_limit(route)))
            return await self._act(ACTIONS[route], visit, request.scope["path"])
        except ClientDisconnect:
            raise
        except Exception as error:
            return await _show(desk, Page("failure", {}), failure=as_shown(error))

    async def _act(self, action: Action, visit: Visit, path: str) -> Response:
        desk, home = visit.desk, action.home.format(name=quote(visit.name, safe=""))
        question = action.question(visit)
        if question and visit.text("confirmed") != (question.word or "yes"):
            asking = {"question": question, "path": quote(path), "home": home}
            return await _show(desk, Page("question", asking), typed=visit.fields)
        try:
            outcome = await action.run(visit)
        except (InvalidRequest, SetupError, NotFound) as error:  # so that what was typed can be corrected
            page = await PAGES[action.home](replace(visit, fields={}))
            return await _show(desk, page, failure=as_shown(error), typed=visit.fields)
        if isinstance(outcome, Page):
            return await _show(desk, outcome, typed=visit.fields)
        await desk.tenancy.directory.catch_up()
        ticket = secrets.token_hex(16)
        self._notices[desk.key.id, ticket] = outcome
        asyncio.get_running_loop().call_later(NOTICE_SECONDS, self._notices.pop, (desk.key.id, ticket), None)
        return RedirectResponse(f"{outcome.path or home}?notice={ticket}", 303)


async def _own_form(request: Request, key: Key, limit: int) -> Mapping[str, str]:
    """The form, if it comes from one of the console's pages, which no other site can read."""
    fields = QueryParams(await read_body(request.headers, request.receive, limit))
    is_foreign = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if is_foreign or not hmac.compare_digest(fields.get("token", "").encode(), _form_token(key).encode()):
        raise Forbidden(
            "This form did not come from the console. Open the page again, and send it from there."
        )
    return {name: text.replace("\r\n", "\n") for name, text in fields.items() if name != "token"}


def _form_token(key: Key) -> str:
    return hmac.digest(key.digest, b"console form", "sha256").hex()


async def _show(
    desk: Desk,
    page: Page,
    *,
    notice: Notice | None = None,
    failure: PartywallError | None = None,
    typed: Mapping[str, str] | None = None,
) -> Response:
    around = {
        "may_change": desk.may_change,
        "token": _form_token(desk.key),
        "store_ok": desk.tenancy.health.ok,
        "notice": notice,
        "failure": failure,
        "typed": typed or {},
    }
    html = await asyncio.to_thread(render, page.template, {**around, **page.values})
    return HTMLResponse(html, status_for_operators(failure) if failure else 200, _HEADERS)
