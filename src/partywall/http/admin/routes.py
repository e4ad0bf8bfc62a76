"""The admin API's routes to the store. Each reads its fields, and blocks on one operation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import Response

from partywall.core.errors import InvalidRequest
from partywall.core.relay import as_json
from partywall.http.admin.explain import explain_request
from partywall.http.admin.usage import UsageQuery, usage_response
from partywall.http.transport.endpoint import Endpoint
from partywall.serving.operations import Operations
from partywall.serving.prefixes.operations import DEFAULT_WAIT
from partywall.tenancy.keys import KeyKind
from partywall.tenancy.tenants import invalid_field
from partywall.tenancy.times import parse_period, parse_time


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _OfTenant(_Fields):
    tenant: str | None = None


class _NewKey(_OfTenant):
    kind: KeyKind = "tenant"
    label: str = ""
    expires: str | None = None


class _Latest(_OfTenant):
    limit: int = Field(default=1000, ge=1, le=100_000)


class _Alerts(_Latest):
    since: str | None = None


class _Waiting(_Fields):
    wait: float = Field(default=DEFAULT_WAIT, ge=0, le=600)


class _NewPrefix(_Waiting):
    model_config = ConfigDict(extra="allow")  # the rest is an entry of `shared_prefixes`

    name: str
    model: str
    replace: bool = False


class _ToExplain(_Fields):
    tenant: str
    request: dict[str, Any]
    api: str | None = None


FieldsT = TypeVar("FieldsT", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class AdminRequest:
    name: str  # from the path
    fields: dict[str, Any]  # the query of a GET, and otherwise the body
    endpoints: Sequence[Endpoint]  # the tenants'

    def parse(self, shape: type[FieldsT]) -> FieldsT:
        try:
            return shape.model_validate(self.fields)
        except ValidationError as error:
            raise invalid_field(error) from None

    def named(self) -> str:
        """The name, for an operation that takes nothing else."""
        self.parse(_Fields)
        return self.name


def _add_tenant(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    name = request.fields.pop("name", None)
    if not isinstance(name, str):
        raise InvalidRequest("name: a string is required", param="name")
    key = operations.add_tenant(name, request.fields)
    return operations.tenant(name) | asdict(key) | _warnings(operations, name)


def _list_tenants(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    request.parse(_Fields)
    return {"data": operations.tenants()}


def _set_tenant(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    return operations.set_tenant(request.name, request.fields) | _warnings(operations, request.name)


def _warnings(operations: Operations, tenant: str) -> dict[str, Any]:
    warnings = operations.warnings(tenant)
    return {"warnings": warnings} if warnings else {}


def _erase(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    return asdict(operations.erase(request.named()))


def _add_key(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    new = request.parse(_NewKey)
    expires_at = None if new.expires is None else parse_time(new.expires, "expires", ahead=True)
    return asdict(operations.add_key(new.tenant, kind=new.kind, label=new.label, expires_at=expires_at))


def _list_keys(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    return {"data": operations.keys(request.parse(_OfTenant).tenant)}


def _add_prefix(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    new = request.parse(_NewPrefix)
    entry = new.model_extra or {}
    return asdict(operations.prefixes.add(new.name, new.model, entry, replacing=new.replace, wait=new.wait))


def _list_prefixes(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    request.parse(_Fields)
    return {"data": operations.prefixes.describe()}


def _remove_prefix(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    return asdict(operations.prefixes.remove(request.name, request.parse(_Waiting).wait))


def _explain(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    asked = request.parse(_ToExplain)
    body = as_json(asked.request)
    return explain_request(operations, request.endpoints, body, tenant=asked.tenant, api=asked.api)


def _usage(operations: Operations, request: AdminRequest) -> Response:
    return usage_response(operations, request.parse(UsageQuery))


def _budgets(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    return {"data": operations.budgets(request.parse(_OfTenant).tenant)}


def _alerts(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    asked = request.parse(_Alerts)
    since, _ = parse_period(asked.since, None)
    return {"data": operations.alerts(asked.tenant, since=since, limit=asked.limit)}


def _log(operations: Operations, request: AdminRequest) -> Mapping[str, Any]:
    asked = request.parse(_Latest)
    return {"data": operations.audit_log(asked.tenant, limit=asked.limit)}


AdminHandler = Callable[[Operations, AdminRequest], Mapping[str, Any] | Response]


def _by_name(operation: Callable[[Operations, str], Mapping[str, Any]]) -> AdminHandler:
    return lambda operations, request: operation(operations, request.named())


STORE_ROUTES: dict[str, dict[str, AdminHandler]] = {
    "/admin/tenants": {"GET": _list_tenants, "POST": _add_tenant},
    "/admin/tenants/{name}": {"GET": _by_name(Operations.tenant), "PATCH": _set_tenant},
    "/admin/tenants/{name}/suspend": {"POST": _by_name(Operations.suspend)},
    "/admin/tenants/{name}/resume": {"POST": _by_name(Operations.resume)},
    "/admin/tenants/{name}/rotate-scope": {"POST": _by_name(Operations.rotate_scope)},
    "/admin/tenants/{name}/erase": {"POST": _erase},
    "/admin/keys": {"GET": _list_keys, "POST": _add_key},
    "/admin/keys/{name}/revoke": {"POST": _by_name(Operations.revoke_key)},
    # No GET gives a prefix's text, since viewers may send any.
    "/admin/prefixes": {"GET": _list_prefixes, "POST": _add_prefix},
    "/admin/prefixes/explain": {"POST": _explain},
    "/admin/prefixes/{name}": {"DELETE": _remove_prefix},
    "/admin/usage": {"GET": _usage},
    "/admin/budgets": {"GET": _budgets},
    "/admin/alerts": {"GET": _alerts},
    "/admin/log": {"GET": _log},
}
CREATING_ROUTES = ("/admin/tenants", "/admin/keys", "/admin/prefixes")
