"""What an operator can do to the store, once, for the commands, the admin API and the console.

Every call blocks.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from partywall.config.models import ModelConfig
from partywall.serving.allowances import allowance_warnings, retained_tokens
from partywall.tenancy import erasure
from partywall.tenancy.alerts import read_alerts
from partywall.tenancy.budgets import Balance, read_balances
from partywall.tenancy.keys import KeyKind, id_of
from partywall.tenancy.periods import Span, period_around
from partywall.tenancy.reports import read_reports
from partywall.tenancy.store import Store
from partywall.tenancy.tenants import Tenant
from partywall.tenancy.usage import Period, Sums, UsageReport, totals

if TYPE_CHECKING:
    from partywall.serving.prefixes.operations import PrefixOperations
    from partywall.serving.prefixes.room import Ruler

Record = dict[str, Any]


@dataclass(frozen=True, slots=True)
class NewKey:
    """The only time that a key is seen."""

    key: str = field(repr=False)
    key_id: str


@dataclass(frozen=True, slots=True)
class UsageTable:
    columns: Sequence[str]
    rows: Iterable[Record]


class Operations:
    """Times are Unix time, and `settings` are the fields of TenantSettings."""

    def __init__(
        self, store: Store, models: Sequence[ModelConfig], live: Mapping[str, "Ruler"] | None = None
    ) -> None:
        """`models` are the config file's. `live` has the rulers of those that this process serves."""
        self._store = store
        self._models = models
        self._live = live or {}

    @property
    def prefixes(self) -> "PrefixOperations":
        from partywall.serving.prefixes.operations import PrefixOperations  # slow: it can load a tokenizer

        return PrefixOperations(self._store, self._models, self._live)

    @property
    def location(self) -> str:
        return self._store.database.location

    def add_tenant(self, name: str, settings: Mapping[str, Any]) -> NewKey:
        key = self._store.add_tenant(name, **settings)
        return NewKey(key, id_of(key))

    def tenants(self) -> list[Record]:
        return [tenant.describe() for tenant in self._store.tenants()]

    def tenant(self, name: str) -> Record:
        return self._store.tenant(name).describe()

    def set_tenant(self, name: str, settings: Mapping[str, Any]) -> Record:
        return self._store.set_tenant(name, **settings).describe()

    def warnings(self, tenant: str) -> list[str]:
        """About its settings, and about all tenants' allowances."""
        return self._model_warnings(self._store.tenant(tenant)) + self._allowance_warnings()

    def _model_warnings(self, tenant: Tenant) -> list[str]:
        """Models are known from the file and from the latest servers. With neither, nothing can be said."""
        servers, allowed = read_reports(self._store).latest.values(), tenant.settings.models
        known = [(model, report.is_priced) for models in servers for model, report in models.items()]
        known += [(config.name, config.price is not None) for config in self._models]
        names = sorted({name for name, _ in known})
        warnings = [
            f"no model is named {name}; there are {', '.join(names)}"
            for name in allowed or ()
            if names and name not in names
        ]
        unpriced = {
            name for name, is_priced in known if not is_priced and (allowed is None or name in allowed)
        }
        if unpriced and tenant.settings.budget is not None:
            warnings.append(
                f"{tenant.name} has a budget, so it is refused the models that have no price: "
                + ", ".join(sorted(unpriced))
            )
        return warnings

    def _allowance_warnings(self) -> list[str]:
        """A pool is known from its last server, or from the file."""
        if not self._store.has_set_allowances():
            return []
        servers = read_reports(self._store).latest.values()
        known = [(model, report.spaces) for models in servers for model, report in models.items()]
        for config in () if known else self._models:
            pool, window, pinned = config.kv_cache_tokens, config.max_model_len, config.pinned_tokens
            if retained := retained_tokens(config, pool=pool or 0, window=window or 1, pinned=pinned or 0):
                known.append((config.name, {"cache_tokens": retained}))
        policies = [tenant.policy for tenant in self._store.tenants() if tenant.status != "erased"]
        return sorted(
            {each for model, spaces in known for each in allowance_warnings(model, spaces, policies).values()}
        )

    def suspend(self, name: str) -> Record:
        return self._store.suspend(name).describe()

    def resume(self, name: str) -> Record:
        return self._store.resume(name).describe()

    def rotate_scope(self, name: str) -> Record:
        return self._store.rotate_scope(name).describe()

    def erase(self, name: str, wait: float = erasure.DEFAULT_WAIT) -> erasure.Receipt:
        return erasure.erase(self._store, name, self._models, wait)

    def add_key(self, tenant: str | None, *, kind: KeyKind, label: str, expires_at: float | None) -> NewKey:
        key = self._store.add_key(tenant, kind=kind, label=label, expires_at=expires_at)
        return NewKey(key, id_of(key))

    def keys(self, tenant: str | None) -> list[Record]:
        return [key.describe(time.time()) for key in self._store.keys(tenant)]

    def revoke_key(self, key_or_id: str) -> Record:
        return self._store.revoke_key(key_or_id).describe(time.time())

    def usage(
        self,
        tenant: str | None,
        *,
        since: float | None,
        until: float | None,
        by: Period | Literal["request"],
        after: Sequence[str] = (),
    ) -> UsageTable:
        report = UsageReport(self._store, tenant, since, until)
        return UsageTable(
            report.columns(by), report.requests() if by == "request" else report.totals(by, after)
        )

    def sums_this_month(self, tenants: Iterable[Tenant]) -> defaultdict[str, Sums]:
        names = totals.few_or_all([tenant.name for tenant in tenants])
        with self._store.database.read() as connection:
            return totals.sums_by_tenant(connection, *period_around(time.time(), "month"), names)

    def timeline(
        self, tenant: str | None, *, since: float, span: Span
    ) -> tuple[defaultdict[str, Sums], Sums]:
        with self._store.database.read() as connection:
            return totals.timeline(connection, since, span, tenant)

    def budgets(self, tenant: str | None) -> list[Record]:
        balances = self.balances(self._store.tenants() if tenant is None else [self._store.tenant(tenant)])
        return [{"tenant": name, **balances[name].describe()} for name in sorted(balances)]

    def balances(self, tenants: Iterable[Tenant]) -> dict[str, Balance]:
        with self._store.database.read() as connection:
            return read_balances(connection, tenants, time.time())

    def alerts(self, tenant: str | None, *, since: float | None, limit: int) -> list[Record]:
        return read_alerts(self._store, tenant, since, limit)

    def audit_log(self, tenant: str | None, *, limit: int) -> list[Record]:
        return self._store.audit_log(tenant, limit)
