"""Shared prefixes as the store holds them. Their text is the only prompt in it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from sqlalchemy import Connection, func, select

from partywall.core.errors import InvalidRequest
from partywall.tenancy.database import as_dict
from partywall.tenancy.schema import audit_log, prefixes, tenants

MAX_PREFIXES = 4096
MAX_PREFIX_BYTES = 2**20
MAX_TOTAL_BYTES = 64 * 2**20  # every server holds all of them, and each removal writes them again


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredPrefix:
    name: str
    model: str
    content: Mapping[str, Any] = field(repr=False)  # the keys of an entry of `shared_prefixes`
    audience: list[str] | None = None  # None is every tenant
    tokens: int = 0  # when it was declared
    revision: int = 0  # the store's, when it was declared


def size_of(prefix: StoredPrefix) -> int:
    """In bytes. Raises for one that is too large to store."""
    try:
        size = len(orjson.dumps(prefix.content))
    except orjson.JSONEncodeError:
        raise InvalidRequest("the prefix nests too deeply, or holds what is not text") from None
    if size > MAX_PREFIX_BYTES:
        raise InvalidRequest(f"the prefix has {size} bytes, and one may have {MAX_PREFIX_BYTES} at most")
    return size


def read(connection: Connection, since: int = 0) -> list[StoredPrefix]:
    """Oldest first."""
    columns = [column for column in prefixes.c if column.name != "size"]
    query = select(*columns).where(prefixes.c.revision > since).order_by("revision")
    return [StoredPrefix(**as_dict(row)) for row in connection.execute(query)]


def revisions(connection: Connection) -> dict[str, int]:
    """By name."""
    return {
        row.name: row.revision for row in connection.execute(select(prefixes.c.name, prefixes.c.revision))
    }


def last_change(connection: Connection, since: int) -> int:
    """The revision of the last addition or removal after `since`, or 0. A removal leaves only a log line."""
    revision, is_change = audit_log.c.revision, audit_log.c.action.in_(["prefix.add", "prefix.remove"])
    return connection.scalar(select(func.max(revision)).where(revision > since, is_change)) or 0


def model_of(connection: Connection, name: str) -> str | None:
    model: str | None = connection.scalar(select(prefixes.c.model).where(prefixes.c.name == name))
    return model


def write(connection: Connection, prefix: StoredPrefix) -> None:
    """It takes the place of any of its name."""
    delete(connection, [prefix.name])
    size = size_of(prefix)
    count, total = connection.execute(select(func.count(), func.coalesce(func.sum(prefixes.c.size), 0))).one()
    if count >= MAX_PREFIXES or total + size > MAX_TOTAL_BYTES:
        raise InvalidRequest(
            f"the store has {count} prefixes of {total} bytes, and takes at most {MAX_PREFIXES} of "
            f"{MAX_TOTAL_BYTES}: remove some"
        )
    row = {column.name: getattr(prefix, column.name) for column in prefixes.c if column.name != "size"}
    connection.execute(prefixes.insert(), row | {"size": size})


def delete(connection: Connection, names: Collection[str]) -> None:
    connection.execute(prefixes.delete().where(prefixes.c.name.in_(names)))


def erased_readers(connection: Connection) -> list[str]:
    """The erased tenants that an audience still names. The first release erases without knowing of any."""
    named = {name for audience in _audiences(connection).values() for name in audience}
    erased = select(tenants.c.name).where(tenants.c.status == "erased").order_by("revision")
    return [name for name in connection.scalars(erased) if name in named]


def leave_audiences(connection: Connection, tenant: str) -> dict[str, list[str]]:
    """Deletes each prefix that was for this tenant alone. Returns what it did, for the audit log."""
    removed, left = [], []
    for name, audience in _audiences(connection).items():
        if audience == [tenant]:
            removed.append(name)
        elif tenant in audience:
            left.append(name)
            others = [other for other in audience if other != tenant]
            connection.execute(prefixes.update().where(prefixes.c.name == name), {"audience": others})
    delete(connection, removed)
    return {key: names for key, names in (("prefixes_removed", removed), ("audiences_left", left)) if names}


def _audiences(connection: Connection) -> dict[str, list[str]]:
    query = select(prefixes.c.name, prefixes.c.audience).where(prefixes.c.audience.is_not(None))
    return {row.name: row.audience for row in connection.execute(query.order_by("name"))}
