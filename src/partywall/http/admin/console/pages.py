"""What each page shows. None changes anything, or shows a prefix's text, so a viewer may open them all."""

import asyncio
from collections.abc import Awaitable, Callable

from partywall.core.errors import NotFound
from partywall.http.admin.console import tenants
from partywall.http.admin.console.charts import history
from partywall.http.admin.console.listing import listing_of, matches, rows_needed
from partywall.http.admin.console.promises import promises_of
from partywall.http.admin.console.visit import Page, Visit, blocking

View = Callable[[Visit], Awaitable[Page]]

_LATEST_ALERTS = 5


def _overview(visit: Visit) -> Page:
    desk = visit.desk
    values = {
        "history": history(visit, None),
        "alerts": desk.operations.alerts(None, since=None, limit=_LATEST_ALERTS)[::-1],
        "unready": [model.name for model in desk.catalog if not model.backend.ready],
        "reloader": desk.reloader,
    }
    return Page("overview", values)


async def _tenants(visit: Visit) -> Page:
    known = list(visit.desk.tenancy.directory.tenants.values())
    return await asyncio.to_thread(tenants.list_tenants, visit, known)


async def _tenant(visit: Visit) -> Page:
    tenancy = visit.desk.tenancy
    if (tenant := tenancy.directory.tenants.get(visit.name)) is None:
        raise NotFound("There is no such tenant.")
    refusals = {
        code: count for (name, code), count in tenancy.traffic.refusals.items() if name == tenant.name
    }
    return await asyncio.to_thread(tenants.show_tenant, visit, tenant, refusals)


def _keys(visit: Visit) -> Page:
    keys = visit.desk.operations.keys(None)[::-1]
    found = [key for key in keys if matches(visit, key["id"], key["kind"], key["tenant"], key["label"])]
    found.sort(key=lambda key: key["kind"] == "tenant")  # the powerful ones first
    return Page("keys", {"listing": listing_of(visit, found)})


def _prefixes(visit: Visit) -> Page:
    prefixes = visit.desk.operations.prefixes.describe()
    found = [prefix for prefix in prefixes if matches(visit, prefix["name"], prefix["model"])]
    models = [model.name for model in visit.desk.catalog if model.task == "generate"]
    return Page("prefixes", {"listing": listing_of(visit, found), "models": models})


async def _explain(_: Visit) -> Page:
    return Page("explain", {"found": None})


async def _models(visit: Visit) -> Page:
    desk = visit.desk
    state = await desk.snapshot()
    promises = {name: promises_of(model) for name, model in state.models.items()}
    return Page("models", {"state": state, "promises": promises, "reloader": desk.reloader})


def _alerts(visit: Visit) -> Page:
    rows = visit.desk.operations.alerts(visit.text("tenant") or None, since=None, limit=rows_needed(visit))
    return Page("alerts", {"listing": listing_of(visit, rows[::-1], is_all=False)})


def _log(visit: Visit) -> Page:
    rows = visit.desk.operations.audit_log(visit.text("tenant") or None, limit=rows_needed(visit))
    return Page("log", {"listing": listing_of(visit, rows[::-1], is_all=False)})


PAGES: dict[str, View] = {
    "/": blocking(_overview),
    "/console/tenants": _tenants,
    "/console/new-tenant": blocking(tenants.new_tenant),
    "/console/tenants/{name}": _tenant,
    "/console/keys": blocking(_keys),
    "/console/prefixes": blocking(_prefixes),
    "/console/prefixes/explain": _explain,
    "/console/models": _models,
    "/console/alerts": blocking(_alerts),
    "/console/log": blocking(_log),
}
