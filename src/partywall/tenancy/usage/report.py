"""Usage as it is exported. Rows are read a few at a time, so a reader who pauses holds no transaction."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from sqlalchemy import select, tuple_

from partywall.core.money import Price, plain
from partywall.tenancy.periods import NAME_LENGTHS, period_named
from partywall.tenancy.schema import usage
from partywall.tenancy.store import Store
from partywall.tenancy.times import timestamp
from partywall.tenancy.usage.records import UsageRecord
from partywall.tenancy.usage.totals import COLUMNS, hours_in_use, sums_by_model

Period = Literal["total", "month", "day", "hour"]

_RECORDS_AT_A_TIME = 2000
_END_OF_TIME = period_named("9999-01")[0]
_MONEY = ("cost", "saved", *(f"{rate}_price" for rate in Price._fields))


class UsageReport:
    """The requests that ended from `since` until just before `until`."""

    def __init__(
        self, store: Store, tenant: str | None = None, since: float | None = None, until: float | None = None
    ) -> None:
        self._database = store.database
        self._tenants = None if tenant is None else [store.tenant(tenant).name]
        self._since = 0 if since is None else min(max(since, 0), _END_OF_TIME)
        self._until = _END_OF_TIME if until is None else min(max(until, 0), _END_OF_TIME)

    @staticmethod
    def keys(by: Period) -> list[str]:
        """The columns that tell one total from another, and that order them."""
        return [*([] if by == "total" else [by]), "tenant", "model"]

    @classmethod
    def columns(cls, by: Period | Literal["request"]) -> list[str]:
        if by == "request":
            return ["at", *UsageRecord._fields[1:-1], *_MONEY]
        return [*cls.keys(by), *COLUMNS]

    def requests(self) -> Iterator[dict[str, Any]]:
        """Oldest first."""
        order, columns = (usage.c.at_ms, usage.c.request_id), self.columns("request")
        query = select(usage).where(usage.c.at_ms < round(self._until * 1000)).order_by(*order)
        if self._tenants:
            query = query.where(usage.c.tenant.in_(self._tenants))
        following = usage.c.at_ms >= round(self._since * 1000)
        while True:
            with self._database.read() as connection:
                rows = connection.execute(query.where(following).limit(_RECORDS_AT_A_TIME)).all()
            for record in map(UsageRecord._make, rows):
                at = timestamp(record.at_ms / 1000, "milliseconds")
                yield dict(zip(columns, [at, *record[1:-1], *_money(record)], strict=True))
            if len(rows) < _RECORDS_AT_A_TIME:
                return
            following = tuple_(*order) > (rows[-1].at_ms, rows[-1].request_id)

    def totals(self, by: Period = "total", after: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """A row for each period, tenant and model, from the one that follows the `keys` in `after`."""
        keys, after = self.keys(by), tuple(after)
        for period, start, end in self._periods(by):
            since, until = max(start, self._since), min(end, self._until)
            if since >= until or period < after[: len(period)]:
                continue
            with self._database.read() as connection:
                sums = sums_by_model(connection, since, until, self._tenants)
            for group in sorted(sums):
                if period + group > after:
                    yield dict(zip(keys, period + group, strict=True)) | sums[group].describe()

    def _periods(self, by: Period) -> list[tuple[tuple[str, ...], float, float]]:
        if by == "total":
            return [((), self._since, self._until)]
        with self._database.read() as connection:
            names = dict.fromkeys(hour[: NAME_LENGTHS[by]] for hour in hours_in_use(connection))
        return [((name,), *period_named(name)) for name in names]


def _money(record: UsageRecord) -> Sequence[str | None]:
    if record.price is None:
        return [None] * len(_MONEY)
    price = Price.parse(record.price)
    return [plain(price.cost(record.usage)), plain(price.saved(record.usage)), *record.price.split()]
