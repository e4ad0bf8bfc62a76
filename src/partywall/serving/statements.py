"""A tenant's own usage and budget, as it may read them."""

import time
from typing import Any, Literal

from partywall.core.errors import Forbidden, InvalidRequest
from partywall.serving.context import RequestContext
from partywall.tenancy.budgets import read_balances
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.health import store_unavailable
from partywall.tenancy.periods import DAY, period_around
from partywall.tenancy.service import Tenancy
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.times import parse_period, timestamp
from partywall.tenancy.usage import UsageReport
from partywall.tenancy.usage.totals import sums_by_tenant

MAX_DAYS = 366

Grouping = Literal["total", "month", "day"]


class Statements:
    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy

    async def of(
        self, context: RequestContext, *, since: str | None, until: str | None, by: Grouping
    ) -> dict[str, Any]:
        """By default from the start of its budget's period to the end of today."""
        if context.caller.user:
            raise Forbidden("An end user's token can't read its tenant's usage.")
        tenant, (start, end) = context.caller.tenant, parse_period(since, until)
        end = period_around(time.time(), "day")[1] if end is None else end
        if not DAY <= end <= time.time() + MAX_DAYS * DAY:
            raise InvalidRequest(
                f"until must be after 1970, and at most {MAX_DAYS} days ahead.", param="until"
            )
        start = period_around(end - 1, tenant.settings.budget_period)[0] if start is None else start
        # Part of a day would be summed from the records of all tenants, which none may make the store do.
        for name, moment in (("until", end), ("since", start)):
            if moment % DAY:
                raise InvalidRequest(f"{name} must be a month or a date, such as 2026-03-31.", param=name)
        if not 0 < end - start <= MAX_DAYS * DAY:
            raise InvalidRequest(f"since must be from 1 to {MAX_DAYS} days before until.", param="since")
        await self._tenancy.journal.flush()
        try:
            return await context.offload(lambda: self._read(tenant, start, end, by), long=True)
        except StoreUnavailable:
            raise store_unavailable() from None

    def _read(self, tenant: Tenant, since: float, until: float, by: Grouping) -> dict[str, Any]:
        store, name = self._tenancy.store, tenant.name
        rows = list(UsageReport(store, name, since, until).totals(by))
        with store.database.read() as connection:
            total = sums_by_tenant(connection, since, until, [name])[name]
            balance = read_balances(connection, [tenant], time.time()).get(name)
        return {
            "tenant": name,
            "since": timestamp(since),
            "until": timestamp(until),
            "data": rows,
            "total": total.describe(),
            "budget": balance.describe() if balance else None,
        }
