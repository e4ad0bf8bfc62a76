"""The list of tenants, and one tenant's page."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from partywall.http.admin.console.charts import history
from partywall.http.admin.console.listing import listing_of, matches
from partywall.http.admin.console.visit import Page, Visit
from partywall.tenancy.budgets import Balance
from partywall.tenancy.periods import period_around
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


_SORT_KEYS: dict[str, Callable[[Row], Any]] = {
    "requests": lambda row: row.sums.requests,
    "name": lambda row: row.tenant.name.lower(),
    "tokens": lambda row: row.sums.prompt_tokens + row.sums.output_tokens,
    "hit_rate": lambda row: row.sums.hit_rate or 0,
    "cost": lambda row: row.sums.cost,
    "saved": lambda row: row.sums.saved,
    "budget": lambda row: row.balance.share_used if row.balance else -1,
}


def list_tenants(visit: Visit, tenants: Sequence[Tenant]) -> Page:
    """Blocks. `tenants` is the server's own copy, which is far quicker to come by than the store's."""
    operations, sort = visit.desk.operations, visit.choice("sort", list(_SORT_KEYS))
    order = visit.choice("order", ["up", "down"] if sort == "name" else ["down", "up"])
    found = [tenant for tenant in tenants if matches(visit, tenant.name, *{tenant.status} - {"active"})]
    sums = operations.sums_by_tenant(*period_around(time.time(), "month"))
    balances = operations.balances(found)
    rows = [Row(tenant, sums[tenant.name], balances.get(tenant.name)) for tenant in found]
    rows.sort(key=_SORT_KEYS["name"])
    rows.sort(key=_SORT_KEYS[sort], reverse=order == "down")
    return Page("tenants", {"listing": listing_of(visit, rows), "sort": sort, "order": order})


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
