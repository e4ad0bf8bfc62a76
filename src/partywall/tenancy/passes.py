"""Checks that a provider has passed. They cost money, so each is kept for all gateways until it expires."""

import time
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import orjson

from partywall.tenancy.schema import passes
from partywall.tenancy.store import Store


@dataclass(frozen=True, slots=True)
class Pass:
    evidence: Any  # as JSON
    expires_at: float


def pass_name(*subject: object) -> str:
    """A hash of all that a pass depends on, so that the store holds none of it."""
    return sha256(orjson.dumps(subject)).hexdigest()


def read_pass(store: Store, name: str) -> Pass | None:
    query = passes.select().where(passes.c.name == name, passes.c.expires_at > time.time())
    with store.database.read() as connection:
        row = connection.execute(query).first()
    return Pass(row.evidence, row.expires_at) if row else None


def write_pass(store: Store, name: str, passed: Pass) -> None:
    values = {"evidence": passed.evidence, "expires_at": passed.expires_at}
    insert = store.database.insert(passes).values(name=name, **values)
    with store.database.write() as connection:
        connection.execute(passes.delete().where(passes.c.expires_at <= time.time()))
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))


def revoke_pass(store: Store, name: str) -> None:
    with store.database.write() as connection:
        connection.execute(passes.delete().where(passes.c.name == name))
