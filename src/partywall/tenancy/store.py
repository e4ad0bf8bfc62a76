"""Tenants, keys and prefixes. Each change is one transaction, which also writes its line of the audit log."""

import asyncio
import copy
import getpass
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar, TypeVarTuple

from sqlalchemy import Connection, Row, func, literal, select

from partywall.core.errors import InvalidRequest, NotFound
from partywall.tenancy import prefixes, schema
from partywall.tenancy.clock import latest_time
from partywall.tenancy.database import Database, as_dict
from partywall.tenancy.keys import Key, KeyKind, digest_of, id_of, new_key
from partywall.tenancy.prefixes import StoredPrefix
from partywall.tenancy.tenants import Tenant, TenantSettings, check_name, is_name
from partywall.tenancy.times import timestamp

MAX_LABEL = 200
MAX_KEY_YEARS = 100
SERVER_LEASE = "server/"  # each running server holds a lease with this prefix

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_KEYS = select(*(schema.keys.c[field.name] for field in fields(Key)))
_TENANTS = select(schema.tenants, schema.added_settings.c.settings.label("added_settings")).outerjoin(
    schema.added_settings, schema.added_settings.c.tenant == schema.tenants.c.name
)
_ADDED_SETTINGS = {"response_ttl", "disk_tokens", "budget", "budget_period", "budget_alert"}


class Conflict(InvalidRequest):
    """The change can't be made to the tenant or the prefix as it is now."""

    code = "conflict"


class Outdated(Conflict):
    """The prefixes have changed since a new one was measured against them."""


@dataclass(frozen=True, slots=True)
class Changes:
    revision: int
    tenants: list[Tenant]
    keys: list[Key]
    prefixes: list[StoredPrefix]
    prefix_names: frozenset[str]  # of all that there are, since one that is removed leaves no row
    prefix_revision: int  # of the last prefix that was added or removed; 0 if none was


class Store:
    """Calls block. `actor` is who the audit log names for a change."""

    def __init__(self, database: Database, actor: str) -> None:
        self.database = database
        self._actor = actor
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="store")

    @classmethod
    def open(cls, data_dir: Path, database_url: str | None = None, *, may_create: bool = True) -> Self:
        return cls(Database(data_dir, database_url, may_create=may_create), f"user:{_login_name()}")

    def acting_as(self, actor: str) -> Self:
        store = copy.copy(self)
        store._actor = actor
        return store

    async def in_thread(self, call: Callable[[*Args], Result], *args: *Args) -> Result:
        """For a server's own upkeep, which must not queue behind tokenizing in the loop's threads."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *args)

    def close(self) -> None:
        self._threads.shutdown()
        self.database.close()

    def add_tenant(self, name: str, /, **settings: Any) -> str:
        """Returns the tenant's first key. `settings` are the fields of TenantSettings."""
        check_name(name, "a tenant")
        values = TenantSettings().changed(settings)
        tenants = schema.tenants
        with self._change("tenant.add", name) as change:
            taken = tenants.select().where(func.lower(tenants.c.name) == name.lower())
            if other := change.connection.execute(taken).first():
                state = (
                    "was erased, and its name can't be used again" if not other.secret else "already exists"
                )
                raise Conflict(f"tenant {other.name} {state}", param="name")
            row = {"name": name, "status": "active", "settings": {}, "secret": secrets.token_bytes(32)}
            age = {
                "epoch": 0,
                "rotated_at": change.rotation_time,
                "created_at": change.at,
                "revision": change.revision,
            }
            change.connection.execute(tenants.insert(), {**row, **age})
            change.set_settings(name, values)
            change.detail |= settings
            return change.add_key("tenant", name)

    def set_tenant(self, name: str, /, **settings: Any) -> Tenant:
        with self._change("tenant.set", name) as change:
            tenant = change.tenant(name)
            changed = tenant.settings.changed(settings)
            if changed.rotate_every != tenant.settings.rotate_every:
                # The old schedule's rotations are folded in, or a retired scope could come back.
                change.rotate(name, by=0)
            change.detail |= settings
            return change.set_settings(name, changed)

    def suspend(self, name: str) -> Tenant:
        with self._change("tenant.suspend", name) as change:
            return change.update(name, status="suspended")

    def resume(self, name: str) -> Tenant:
        with self._change("tenant.resume", name) as change:
            return change.update(name, status="active")

    def rotate_scope(self, name: str) -> Tenant:
        with self._change("tenant.rotate-scope", name) as change:
            return change.rotate(name, by=1)

    def erase(self, name: str) -> None:
        """Revoke the keys, destroy the secret and its own prefixes, and ask servers to zero the pages.

        The name stays, so that it is never used again.
        """
        keys, leases = schema.keys, schema.leases
        with self._change("tenant.erase", name) as change:
            execute = change.connection.execute
            change.update(name, status="erased", secret=b"", settings={})
            execute(schema.added_settings.delete().where(schema.added_settings.c.tenant == name))
            revoked_at = func.coalesce(keys.c.revoked_at, change.at)
            revoke = keys.update().values(revoked_at=revoked_at, label="", revision=change.revision)
            execute(revoke.where(keys.c.tenant == name))
            execute(schema.alerts.delete().where(schema.alerts.c.tenant == name))
            change.detail |= prefixes.leave_audiences(change.connection, name)
            running = select(literal(name), leases.c.name).where(
                leases.c.name.startswith(SERVER_LEASE),
                leases.c.expires_at > self.database.now(change.connection),
            )
            execute(schema.erasures.insert().from_select(["tenant", "server"], running))

    def add_key(
        self,
        tenant: str | None,
        *,
        kind: KeyKind = "tenant",
        label: str = "",
        expires_at: float | None = None,
    ) -> str:
        if (kind == "tenant") != (tenant is not None):
            raise InvalidRequest(
                "a key is for one tenant, or is a service, admin or viewer key", param="tenant"
            )
        if len(label) > MAX_LABEL or not label.isprintable():
            raise InvalidRequest(f"a label has at most {MAX_LABEL} printable characters", param="label")
        if expires_at is not None and not 0 < expires_at - time.time() < MAX_KEY_YEARS * 365 * 86_400:
            raise InvalidRequest(f"expires must be within the next {MAX_KEY_YEARS} years", param="expires")
        with self._change("key.add", tenant) as change:
            if tenant is not None:
                change.tenant(tenant)
            change.detail |= {"kind": kind, "expires": expires_at and timestamp(expires_at)}
            return change.add_key(kind, tenant, label, expires_at)

    def revoke_key(self, key_or_id: str) -> Key:
        keys, text = schema.keys, key_or_id.strip()
        named = keys.c.id == (text if text.startswith("key_") and is_name(text) else id_of(text))
        with self._change("key.revoke", None) as change:
            revoked_at = func.coalesce(keys.c.revoked_at, change.at)
            change.connection.execute(
                keys.update().where(named).values(revoked_at=revoked_at, revision=change.revision)
            )
            if not (row := change.connection.execute(_KEYS.where(named)).first()):
                raise NotFound("there is no such key; `partywall key list` shows their ids")
            change.subject, change.detail["key"] = row.tenant, row.id
            return Key(*row)

    def put_prefix(self, prefix: StoredPrefix, beside: Sequence[StoredPrefix]) -> StoredPrefix:
        """`beside` has all the prefixes that were stored when it was found to fit.

        Measuring is too slow to do under the store's lock, so a change since then raises Outdated.
        """
        with self._change("prefix.add", None) as change:
            known = {each.name: each.revision for each in beside}
            if prefixes.revisions(change.connection) != known:
                raise Outdated("other prefixes are being changed; try again")
            living = select(schema.tenants.c.name).where(schema.tenants.c.status != "erased")
            if unknown := sorted(set(prefix.audience or ()) - set(change.connection.scalars(living))):
                raise InvalidRequest(
                    f"there is no tenant named {unknown[0][:64]!r}; `partywall tenant list` shows them",
                    param="audience",
                )
            stored = replace(prefix, revision=change.revision)
            prefixes.write(change.connection, stored)
            change.detail |= {"prefix": prefix.name, "model": prefix.model, "tokens": prefix.tokens}
            change.detail |= {"audience": prefix.audience or "all", "replaced": prefix.name in known}
            return stored

    def remove_prefix(self, name: str) -> tuple[str, int]:
        """Returns its model, and the revision of this change."""
        with self._change("prefix.remove", None) as change:
            if not (is_name(name) and (model := prefixes.model_of(change.connection, name))):
                raise NotFound(
                    "the store has no such prefix; `partywall prefix list` shows their names, "
                    "and which are in the config file"
                )
            prefixes.delete(change.connection, [name])
            change.detail["prefix"] = name
            return model, change.revision

    def note_reload(self, changes: Mapping[str, Sequence[str]]) -> None:
        with self._change("config.reload", None) as change:
            change.detail |= changes

    def finish_erasures(self) -> None:
        """Does to the prefixes what an erasure by the first release has left undone."""
        with self.database.read() as connection:
            names = prefixes.erased_readers(connection)
        for name in names:
            with self._change("prefix.erase", name) as change:
                change.detail |= prefixes.leave_audiences(change.connection, name)
        if names:
            self.scrub_prefixes()

    def scrub_prefixes(self) -> bool:
        """Overwrites the text of those that are gone. False if the store's files may still hold some."""
        return self.database.scrub(schema.prefixes)

    def prefixes(self) -> list[StoredPrefix]:
        """Oldest first."""
        with self.database.read() as connection:
            return prefixes.read(connection)

    def has_set_allowances(self) -> bool:
        """Whether any tenant has a number for one. This is far quicker than reading them all."""
        allowances = (
            schema.tenants.c.settings["cache_tokens"],
            schema.added_settings.c.settings["disk_tokens"],
        )
        with self.database.read() as connection:
            return any(connection.scalar(select(func.max(each.as_float()))) for each in allowances)

    def note_uses(self, key_ids: Iterable[str]) -> None:
        keys = schema.keys
        used = select(self.database.each([[key_id] for key_id in key_ids])[0].as_string())
        # A row that another server has locked is being given the same time.
        free = select(keys.c.id).where(keys.c.id.in_(used)).with_for_update(skip_locked=True)
        with self.database.write() as connection:
            connection.execute(keys.update().where(keys.c.id.in_(free)).values(last_used_at=time.time()))

    def tenant(self, name: str) -> Tenant:
        with self.database.read() as connection:
            return _find(connection, name)

    def tenants(self) -> list[Tenant]:
        """By name, erased ones included."""
        with self.database.read() as connection:
            return [_tenant(row) for row in connection.execute(_TENANTS.order_by("name"))]

    def keys(self, tenant: str | None = None) -> list[Key]:
        query = _KEYS.order_by("created_at")
        with self.database.read() as connection:
            if tenant is not None:
                query = query.where(schema.keys.c.tenant == _find(connection, tenant).name)
            return [Key(*row) for row in connection.execute(query)]

    def changes_since(self, known: int) -> Changes | None:
        """None if there are none. If the store is older than `known`, as after a restore, all of it."""
        with self.database.read() as connection:
            revision = connection.execute(schema.revision.select()).scalar_one()
            if revision == known:
                return None
            since = known if revision > known else 0
            # Keys first: whatever is committed meanwhile, no key then arrives without its tenant.
            keys = [Key(*row) for row in connection.execute(_KEYS.where(schema.keys.c.revision > since))]
            rows = connection.execute(_TENANTS.where(schema.tenants.c.revision > since))
            tenants = [_tenant(row) for row in rows]
            last = prefixes.last_change(connection, since)  # first, so that it claims no more than is read
            names = frozenset(prefixes.revisions(connection))
            return Changes(revision, tenants, keys, prefixes.read(connection, since), names, last)

    def audit_log(self, tenant: str | None = None, limit: int = 1000) -> list[dict[str, Any]]:
        """The latest changes, oldest first."""
        log = schema.audit_log
        query = log.select().order_by(log.c.revision.desc()).limit(limit)
        with self.database.read() as connection:
            if tenant is not None:
                query = query.where(log.c.tenant == _find(connection, tenant).name)
            rows = connection.execute(query).all()
        return [{**as_dict(row), "at": timestamp(row.at)} for row in reversed(rows)]

    @contextmanager
    def _change(self, action: str, tenant: str | None) -> Iterator["_Change"]:
        counter = schema.revision.c.value
        with self.database.write() as connection:
            increment = schema.revision.update().values(value=counter + 1)
            connection.execute(increment)
            change = _Change(
                connection, connection.execute(select(counter)).scalar_one(), time.time(), tenant, {}
            )
            yield change
            line = {"revision": change.revision, "at": change.at, "actor": self._actor, "action": action}
            connection.execute(
                schema.audit_log.insert(), line | {"tenant": change.subject, "detail": change.detail}
            )


@dataclass(slots=True)
class _Change:
    connection: Connection
    revision: int
    at: float
    subject: str | None
    detail: dict[str, Any]

    @property
    def rotation_time(self) -> float:
        return latest_time(self.connection, self.at)

    def tenant(self, name: str) -> Tenant:
        tenant = _find(self.connection, name)
        if tenant.status == "erased":
            raise Conflict(f"tenant {name} was erased")
        return tenant

    def update(self, name: str, **values: Any) -> Tenant:
        named = schema.tenants.c.name == self.tenant(name).name
        self.connection.execute(schema.tenants.update().where(named), values | {"revision": self.revision})
        return _find(self.connection, name)

    def rotate(self, name: str, *, by: int) -> Tenant:
        now = self.rotation_time
        return self.update(name, epoch=self.tenant(name).epoch_at(now) + by, rotated_at=now)

    def set_settings(self, name: str, settings: TenantSettings) -> Tenant:
        added = schema.added_settings
        self.connection.execute(added.delete().where(added.c.tenant == name))
        self.connection.execute(
            added.insert(), {"tenant": name, "settings": settings.model_dump(include=_ADDED_SETTINGS)}
        )
        return self.update(name, settings=settings.model_dump(exclude=_ADDED_SETTINGS))

    def add_key(
        self, kind: KeyKind, tenant: str | None, label: str = "", expires_at: float | None = None
    ) -> str:
        key = new_key()
        row = {"id": id_of(key), "digest": digest_of(key), "kind": kind, "tenant": tenant, "label": label}
        times = {"created_at": self.at, "expires_at": expires_at, "revision": self.revision}
        self.connection.execute(schema.keys.insert(), {**row, **times})
        self.detail["key"] = id_of(key)
        return key


def _find(connection: Connection, name: str) -> Tenant:
    named = _TENANTS.where(schema.tenants.c.name == name)
    if not (is_name(name) and (row := connection.execute(named).first())):
        raise NotFound("there is no such tenant; `partywall tenant list` shows their names")
    return _tenant(row)


def _tenant(row: Row[Any]) -> Tenant:
    settings = TenantSettings.model_validate(row.settings | (row.added_settings or {}))
    return Tenant(row.name, row.status, settings, row.secret, row.epoch, row.rotated_at, row.created_at)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return str(os.getuid())
