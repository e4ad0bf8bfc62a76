"""The admin API's operations. Each blocks on the store, and mirrors a command."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from partywall.config.models import ModelConfig
from partywall.core.errors import InvalidRequest
from partywall.tenancy import erasure
from partywall.tenancy.alerts import read_alerts
from partywall.tenancy.keys import KeyKind, id_of
from partywall.tenancy.store import Store
from partywall.tenancy.tenants import invalid_field
from partywall.tenancy.times import parse_period, parse_time
from partywall.tenancy.usage import Period, UsageReport


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _OfTenant(_Fields):
    tenant: str | None = None


class _NewKey(_OfTenant):
    kind: KeyKind = "tenant"
    label: str = ""
    expires: str | None = None


class _Usage(_OfTenant):
    since: str | None = None
    until: str | None = None
    by: Period = "total"


class _Latest(_OfTenant):
    limit: int = Field(default=1000, ge=1, le=100_000)


class _Alerts(_Latest):
    since: str | None = None


FieldsT = TypeVar("FieldsT", bound=_Fields)


@dataclass(frozen=True, slots=True)
class Call:
    store: Store
    name: str  # from the path
    fields: dict[str, Any]  # the query of a GET, and otherwise the body
    models: Sequence[ModelConfig]

    def parse(self, shape: type[FieldsT]) -> FieldsT:
        try:
            return shape.model_validate(self.fields)
        except ValidationError as error:
            raise invalid_field(error) from None

    def named(self) -> str:
        """The name, for an operation that takes nothing else."""
        self.parse(_Fields)
        return self.name


def _add_tenant(call: Call) -> Mapping[str, Any]:
    name = call.fields.pop("name", None)
    if not isinstance(name, str):
        raise InvalidRequest("name: a string is required", param="name")
    key = call.store.add_tenant(name, **call.fields)
    return {**call.store.tenant(name).describe(), "key": key, "key_id": id_of(key)}


def _list_tenants(call: Call) -> Mapping[str, Any]:
    call.parse(_Fields)
    return {"data": [tenant.describe() for tenant in call.store.tenants()]}


def _add_key(call: Call) -> Mapping[str, Any]:
    new = call.parse(_NewKey)
    expires_at = None if new.expires is None else parse_time(new.expires, "expires", ahead=True)
    key = call.store.add_key(new.tenant, kind=new.kind, label=new.label, expires_at=expires_at)
    return {"key": key, "key_id": id_of(key)}


def _list_keys(call: Call) -> Mapping[str, Any]:
    return {"data": [key.describe(time.time()) for key in call.store.keys(call.parse(_OfTenant).tenant)]}


def _usage(call: Call) -> Mapping[str, Any]:
    asked = call.parse(_Usage)
    return {
        "data": UsageReport(call.store, asked.tenant, *parse_period(asked.since, asked.until)).totals(
            asked.by
        )
    }


def _alerts(call: Call) -> Mapping[str, Any]:
    asked = call.parse(_Alerts)
    since, _ = parse_period(asked.since, None)
    return {"data": read_alerts(call.store, asked.tenant, since, asked.limit)}


def _log(call: Call) -> Mapping[str, Any]:
    asked = call.parse(_Latest)
    return {"data": call.store.audit_log(asked.tenant, asked.limit)}


Operation = Callable[[Call], Mapping[str, Any]]

OPERATIONS: dict[str, dict[str, Operation]] = {
    "/admin/tenants": {"GET": _list_tenants, "POST": _add_tenant},
    "/admin/tenants/{name}": {
        "GET": lambda call: call.store.tenant(call.named()).describe(),
        "PATCH": lambda call: call.store.set_tenant(call.name, **call.fields).describe(),
    },
    "/admin/tenants/{name}/suspend": {"POST": lambda call: call.store.suspend(call.named()).describe()},
    "/admin/tenants/{name}/resume": {"POST": lambda call: call.store.resume(call.named()).describe()},
    "/admin/tenants/{name}/rotate-scope": {
        "POST": lambda call: call.store.rotate_scope(call.named()).describe()
    },
    "/admin/tenants/{name}/erase": {
        "POST": lambda call: asdict(erasure.erase(call.store, call.named(), call.models))
    },
    "/admin/keys": {"GET": _list_keys, "POST": _add_key},
    "/admin/keys/{name}/revoke": {
        "POST": lambda call: call.store.revoke_key(call.named()).describe(time.time())
    },
    "/admin/usage": {"GET": _usage},
    "/admin/alerts": {"GET": _alerts},
    "/admin/log": {"GET": _log},
}
