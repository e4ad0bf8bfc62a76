"""One server's reservations. The journal posts all that have gathered in one transaction."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal

from partywall.core.errors import BudgetExceeded
from partywall.core.money import plain
from partywall.core.waiting import wait_at_most
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.budgets.balances import Balance, lock_budgets, read_balances, write_reservations
from partywall.tenancy.database import Database
from partywall.tenancy.health import HUNG_AFTER, store_unavailable
from partywall.tenancy.periods import period_name
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.times import timestamp
from partywall.tenancy.usage import UsageRecord, write_usage

_Key = tuple[str, str]  # a tenant's name, and the day on which it reserved


@dataclass(eq=False, slots=True)
class Hold:
    """One request's reservation. Settle it whether `reserve` returned or raised."""

    tenant: Tenant
    amount: Decimal
    key: _Key | None = None  # once the store has it
    refused_by: Balance | None = None
    is_settled: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class Posting:
    """What one transaction is to do, and then what it found. A thread has it meanwhile."""

    server: str
    held: dict[_Key, Decimal]  # all that the server holds for these tenants
    tenants: dict[str, Tenant]
    asking: Sequence[Hold]
    granted: dict[Hold, _Key] = field(default_factory=dict)
    refused: dict[Hold, Balance] = field(default_factory=dict)
    alerts: dict[str, AlertRecord] = field(default_factory=dict)  # by a name that is raised once a day

    def write(self, database: Database, records: Sequence[UsageRecord]) -> None:
        """`records` has those of all the requests that it settles. Blocks."""
        with database.write() as connection:
            if self.tenants:
                lock_budgets(connection, list(self.tenants))
            if records:
                write_usage(database, connection, records)
            if self.held:
                write_reservations(database, connection, self.server, self.held)
            if self.tenants:
                now = database.now(connection)
                self._decide(read_balances(connection, self.tenants.values(), now), period_name(now, "day"))
            if self.granted:
                grown = {key: self.held[key] for key in self.granted.values()}
                write_reservations(database, connection, self.server, grown)

    def _decide(self, balances: Mapping[str, Balance], today: str) -> None:
        for name, balance in balances.items():
            if self._is_low(name, balance):
                share = balance.spent / balance.budget if balance.budget else 1
                self._alert(name, "budget_low", f"{share:.0%} of its budget is spent", balance)
        for hold in self.asking:
            name, balance = hold.tenant.name, balances[hold.tenant.name]
            if balance.used + hold.amount > balance.budget:
                self.refused[hold] = balance
                self._alert(name, "budget_exceeded", "a request was refused for its budget", balance)
            else:
                self.granted[hold] = key = name, today
                self.held[key] = self.held.get(key, 0) + hold.amount
                balance.reserved += hold.amount

    def _is_low(self, tenant: str, balance: Balance) -> bool:
        """What is only reserved doesn't count, since most of it comes back."""
        threshold = self.tenants[tenant].settings.budget_alert * balance.budget / 100
        return bool(balance.spent) and balance.spent >= threshold

    def _alert(self, tenant: str, kind: str, what: str, balance: Balance) -> None:
        amounts = f"{plain(balance.spent)} spent and {plain(balance.reserved)} reserved"
        message = f"{what}: {amounts} of {plain(balance.budget)}, until {timestamp(balance.until)}"
        # One oversized request in the morning must not silence the alert for the budget's real end.
        stage = "late" if self._is_low(tenant, balance) else "early"
        name = f"alert/{kind}/{tenant}/{plain(balance.budget)}/{stage}"
        self.alerts.setdefault(name, AlertRecord(kind, message, tenant))


class Ledger:
    """It lives on the event loop."""

    def __init__(self, server: str, post_now: Callable[[], None]) -> None:
        self._server = server
        self._post_now = post_now
        self._held: dict[str, dict[str, Decimal]] = {}  # by tenant and day
        self._unposted: dict[str, Tenant] = {}  # those for which the store may have other amounts
        self._asking: list[Hold] = []

    @property
    def has_work(self) -> bool:
        return bool(self._unposted)

    async def reserve(self, hold: Hold) -> None:
        self._asking.append(hold)
        self._note(hold.tenant)
        await wait_at_most(hold.answered, HUNG_AFTER)
        if hold.refused_by:
            raise _exceeded(hold.refused_by)
        if hold.key is None:
            raise store_unavailable()

    def settle(self, hold: Hold, *, standing: Decimal) -> None:
        """Give back all but `standing`. The request's record must be with the journal by now."""
        hold.is_settled = True
        if hold.key:
            self._add(hold.key, standing - hold.amount)
            self._note(hold.tenant)

    @contextmanager
    def posting(self) -> Iterator[Posting]:
        """The block writes it. If that fails, nothing is granted, and the amounts are posted again later."""
        tenants, self._unposted = self._unposted, {}
        asking, self._asking = [hold for hold in self._asking if not hold.is_settled], []
        tenants |= {hold.tenant.name: hold.tenant for hold in asking}
        held = {(name, day): amount for name in tenants for day, amount in self._held.get(name, {}).items()}
        posting = Posting(self._server, held, tenants, asking)
        try:
            yield posting
        except BaseException:
            self._unposted = tenants | self._unposted
            for key in posting.granted.values():  # the commit may have gone through all the same
                self._add(key, Decimal())
            raise
        else:
            self._adopt(posting)
        finally:
            for hold in asking:
                hold.answered.set()

    def _adopt(self, posting: Posting) -> None:
        for name in posting.tenants.keys() - self._unposted.keys():
            self._held[name] = {day: amount for day, amount in self._held.get(name, {}).items() if amount}
        for hold, balance in posting.refused.items():
            hold.refused_by = balance
        for hold, key in posting.granted.items():
            hold.key = key
            self._add(key, hold.amount)
            if hold.is_settled:  # its client left while it waited
                self.settle(hold, standing=Decimal())

    def _add(self, key: _Key, amount: Decimal) -> None:
        days = self._held.setdefault(key[0], {})
        days[key[1]] = days.get(key[1], 0) + amount

    def _note(self, tenant: Tenant) -> None:
        self._unposted[tenant.name] = tenant
        self._post_now()


def _exceeded(balance: Balance) -> BudgetExceeded:
    """It names no amount, since an end user may read it."""
    if balance.used >= balance.budget:
        cause = f"Your budget for this {balance.period} is used up."
    else:
        cause = f"This request may cost more than is left of your budget for this {balance.period}. "
        cause += "A shorter prompt or a lower max_tokens may fit."
    return BudgetExceeded(f"{cause} The budget starts again at {timestamp(balance.until)}.")
