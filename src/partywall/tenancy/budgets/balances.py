"""Where budgets stand in the store."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import Connection, select

from partywall.core.money import plain
from partywall.tenancy.database import Database
from partywall.tenancy.periods import period_around, period_name
from partywall.tenancy.schema import reservations, tenants
from partywall.tenancy.tenants import BudgetPeriod, Tenant
from partywall.tenancy.times import timestamp
from partywall.tenancy.usage.totals import few_or_all, sums_by_tenant


@dataclass(slots=True)
class Balance:
    budget: Decimal
    period: BudgetPeriod
    until: float
    spent: Decimal
    reserved: Decimal = Decimal()  # by running requests, and by those whose usage never became known

    @property
    def used(self) -> Decimal:
        return self.spent + self.reserved

    @property
    def share_used(self) -> float:
        return float(self.used / self.budget) if self.budget else 1.0

    def describe(self) -> dict[str, str]:
        return {
            "amount": plain(self.budget),
            "period": self.period,
            "spent": plain(self.spent),
            "reserved": plain(self.reserved),
            "remaining": plain(max(self.budget - self.used, Decimal())),
            "resets": timestamp(self.until),
        }


def read_balances(connection: Connection, owners: Iterable[Tenant], now: float) -> dict[str, Balance]:
    """By name, for those that have a budget."""
    budgets: defaultdict[BudgetPeriod, dict[str, Decimal]] = defaultdict(dict)
    for tenant in owners:
        if tenant.settings.budget is not None:
            budgets[tenant.settings.budget_period][tenant.name] = tenant.settings.budget
    balances: dict[str, Balance] = {}
    for period, amounts in budgets.items():
        since, until = period_around(now, period)
        names = few_or_all(amounts)
        sums = sums_by_tenant(connection, since, until, names)
        balances |= {name: Balance(amounts[name], period, until, sums[name].cost) for name in amounts}
        for name, amount in _reserved(connection, since, until, names):
            if name in amounts:
                balances[name].reserved += Decimal(amount)
    return balances


def lock_budgets(connection: Connection, names: Collection[str]) -> None:
    """Until the transaction ends. SQLite's has the whole store already."""
    named = select(tenants.c.name).where(tenants.c.name.in_(names))
    connection.execute(named.order_by("name").with_for_update())


def write_reservations(
    database: Database, connection: Connection, server: str, amounts: Mapping[tuple[str, str], Decimal]
) -> None:
    """By tenant and day. Each is all that the server holds, so writing it twice is harmless."""
    rows = [
        {"tenant": tenant, "day": day, "server": server, "amount": plain(amount)}
        for (tenant, day), amount in amounts.items()
    ]
    insert = database.insert(reservations)
    key, changed = reservations.primary_key.columns, {"amount": insert.excluded.amount}
    connection.execute(insert.on_conflict_do_update(index_elements=key, set_=changed), rows)
    if settled := {tenant for (tenant, _), amount in amounts.items() if not amount}:
        connection.execute(
            reservations.delete().where(reservations.c.tenant.in_(settled), reservations.c.amount == "0")
        )


def _reserved(
    connection: Connection, since: float, until: float, names: Collection[str] | None
) -> Iterable[tuple[str, str]]:
    day = reservations.c.day
    query = select(reservations.c.tenant, reservations.c.amount)
    query = query.where(day >= period_name(since, "day"), day < period_name(until, "day"))
    return connection.execute(query if names is None else query.where(reservations.c.tenant.in_(names)))
