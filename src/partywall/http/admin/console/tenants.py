"""The list of tenants, and one tenant's page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from partywall.http.admin.console.charts import history
from partywall.http.admin.console.listing import listing_of, matches
from partywall.http.admin.console.visit import Page, Visit
from partywall.serving.operations import Operations
from partywall.tenancy.budgets import Balance
from partywall.tenancy.spelling import spell_settings
from partywall.tenancy.tenants import Tenant, TenantSettings
from partywall.tenancy.usage import Sums

LATEST_ROWS = 10


@dataclass(frozen=True, slots=True)
class Setting:
    label: str
    hint: str = ""
    choices: Sequence[str] = ()


SETTINGS = {
    "budget": Setting("Budget", "An amount, or none"),
    "budget_period": Setting("Budget period", "In UTC", ["month", "week", "day"]),
    "budget_alert": Setting("Alert at", "Percent of the budget"),
    "rpm": Setting("Requests a minute", "A number, or none"),
    "tpm": Setting("Tokens a minute", "A number, or none"),
    "concurrency": Setting("Requests at once", "A number, or none"),
    "models": Setting("Models", "Names with commas, or all"),
    "weight": Setting("Weight", "Its share of a busy model"),
    "cache_tokens": Setting("Cache allowance", "Tokens, or auto"),
    "disk_tokens": Setting("Disk allowance", "Tokens, or auto"),
    "cache_ttl": Setting("Keep idle pages for", "Such as 10m"),
    "response_ttl": Setting("Keep responses for", "Such as 24h, or 0"),
    "rotate_every": Setting("Rotate its scope every", "Such as 24h, or never"),
    "isolate_users": Setting("Isolate its users", "A cache for each", ["no", "yes"]),
}


@dataclass(frozen=True, slots=True)
class Row:
    tenant: Tenant
    sums: Sums
    balance: Balance | None


_MEASURES: dict[str, Callable[[Sums], Any]] = {
    "requests": lambda sums: sums.requests,
    "tokens": lambda sums: sums.prompt_tokens + sums.output_tokens,
    "hit_rate": lambda sums: sums.hit_rate or 0,
    "cost": lambda sums: sums.cost,
    "saved": lambda sums: sums.saved,
}


def list_tenants(visit: Visit, tenants: Sequence[Tenant]) -> Page:
    """Blocks. `tenants` is the server's own copy, which is far quicker to come by than the store's."""
    operations, sort = visit.desk.operations, visit.choice("sort", [*_MEASURES, "name", "budget"])
    order = visit.choice("order", ["up", "down"] if sort == "name" else ["down", "up"])
    found = [tenant for tenant in tenants if matches(visit, tenant.name, *{tenant.status} - {"active"})]
    found.sort(key=lambda tenant: tenant.name.lower())
    found.sort(key=_sort_key(operations, found, sort), reverse=order == "down")
    shown = listing_of(visit, found)
    sums, balances = operations.sums_this_month(shown.rows), operations.balances(shown.rows)
    rows = [Row(tenant, sums[tenant.name], balances.get(tenant.name)) for tenant in shown.rows]
    return Page("tenants", {"listing": replace(shown, rows=rows), "sort": sort, "order": order})


def _sort_key(operations: Operations, tenants: Sequence[Tenant], sort: str) -> Callable[[Tenant], Any]:
    """Of all these tenants, it reads only what they are sorted by."""
    if sort == "name":
        return lambda tenant: tenant.name.lower()
    if sort == "budget":
        balances = operations.balances(tenants)
        return lambda tenant: balances[tenant.name].share_used if tenant.name in balances else -1
    sums = operations.sums_this_month(tenants)
    return lambda tenant: _MEASURES[sort](sums[tenant.name])


def new_tenant(_: Visit) -> Page:
    return Page("new_tenant", {"settings": SETTINGS, "spelled": spell_settings(TenantSettings())})


def show_tenant(visit: Visit, tenant: Tenant, refusals: dict[str, int]) -> Page:
    """Blocks."""
    operations, name = visit.desk.operations, tenant.name
    values = {
        "tenant": tenant,
        "balance": operations.balances([tenant]).get(name),
        "history": history(visit, name),
        "refusals": refusals,
        "settings": SETTINGS,
        "spelled": spell_settings(tenant.settings),
        "keys": operations.keys(name)[::-1],
        "alerts": operations.alerts(name, since=None, limit=LATEST_ROWS)[::-1],
        "log": operations.audit_log(name, limit=LATEST_ROWS)[::-1],
        "most_rows": LATEST_ROWS,
    }
    return Page("tenant", values)
