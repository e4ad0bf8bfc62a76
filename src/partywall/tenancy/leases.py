"""Named, expiring leases: at most one process holds a name at a time."""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select

from partywall.tenancy.schema import leases
from partywall.tenancy.store import Store


@dataclass(eq=False, slots=True)
class Tenure:
    """One unbroken holding of a name. Once another process has had the name, it is over for good."""

    name: str
    token: str
    deadline: float  # on the monotonic clock, and no later than the store's expiry

    @property
    def held(self) -> bool:
        """Whether no one else can have the name now. No I/O."""
        return time.monotonic() < self.deadline


class Leases:
    """Every call blocks, and may raise StoreUnavailable."""

    def __init__(self, store: Store, ttl: float) -> None:
        self._database = store.database
        self._ttl = ttl

    def acquire(self, name: str) -> Tenure | None:
        """None if the name is held, even by this process. Anyone may have had it before."""
        tenure = Tenure(name, secrets.token_hex(16), time.monotonic() + self._ttl)
        with self._database.write() as connection:
            now = self._database.now(connection)
            ours = {"holder": tenure.token, "expires_at": now + self._ttl}
            insert = self._database.insert(leases).values(name=name, **ours)
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=["name"], set_=ours, where=leases.c.expires_at <= now
                )
            )
            holder = connection.scalar(select(leases.c.holder).where(leases.c.name == name))
        return tenure if holder == tenure.token else None

    def renew(self, tenures: Sequence[Tenure]) -> list[Tenure]:
        """Returns those that are over. One that lapsed while no one took its name carries on."""
        deadline = time.monotonic() + self._ttl
        ours = leases.c.holder.in_([tenure.token for tenure in tenures])
        with self._database.write() as connection:
            connection.execute(
                leases.update().where(ours).values(expires_at=self._database.now(connection) + self._ttl)
            )
            kept = set(connection.scalars(select(leases.c.holder).where(ours)))
        for tenure in tenures:
            tenure.deadline = deadline if tenure.token in kept else -math.inf
        return [tenure for tenure in tenures if tenure.token not in kept]

    def release(self, tenures: Sequence[Tenure]) -> None:
        for tenure in tenures:
            tenure.deadline = -math.inf
        with self._database.write() as connection:
            connection.execute(
                leases.delete().where(leases.c.holder.in_([tenure.token for tenure in tenures]))
            )

    def held(self, prefix: str) -> list[str]:
        """The names with this prefix that some process holds now."""
        with self._database.read() as connection:
            live = select(leases.c.name).where(leases.c.expires_at > self._database.now(connection))
            return sorted(connection.scalars(live.where(leases.c.name.startswith(prefix, autoescape=True))))
