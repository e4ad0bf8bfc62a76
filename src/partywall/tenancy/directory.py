"""A server's copy of the tenants, keys and prefixes, so that no request waits for the store."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from partywall.core.errors import Forbidden, Unauthenticated
from partywall.core.scope import EndUser, TenantPolicy
from partywall.core.waiting import wait_at_most
from partywall.tenancy.callers import Caller
from partywall.tenancy.clock import RotationClock
from partywall.tenancy.health import StoreHealth
from partywall.tenancy.keys import Key, digest_of
from partywall.tenancy.prefixes import StoredPrefix
from partywall.tenancy.store import Changes, Store
from partywall.tenancy.tenants import Tenant

POLL_INTERVAL = 0.25
MIN_POLL_INTERVAL = 0.02


class Directory:
    def __init__(self, store: Store, health: StoreHealth | None = None) -> None:
        self._store = store
        self._health = health or StoreHealth()
        self.clock = RotationClock()
        self._revision = 0
        self._tenants: dict[str, Tenant] = {}
        self._keys: dict[bytes, Key] = {}
        self._used: set[str] = set()
        self.prefixes: Sequence[StoredPrefix] = ()  # oldest first. It is replaced, never changed
        self.prefix_revision = 0  # `prefixes` has every addition and removal up to this one
        self._hurry = asyncio.Event()
        self._next_poll = asyncio.Event()  # set when a poll that has yet to begin is over
        if changes := store.changes_since(0):
            self._apply(changes)

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        """By name, erased ones included."""
        return self._tenants

    def policies(self) -> list[TenantPolicy]:
        """A suspended tenant keeps its share of the cache, so that suspension moves no one's allowance."""
        return [tenant.policy for tenant in self._tenants.values() if tenant.status != "erased"]

    def authenticate(self, key: str, acting_for: str | None) -> Caller:
        """Whom a key stands for. `confirm` says whether they may be served now."""
        known = self._valid(digest_of(key))
        if known.kind == "service":
            if not acting_for:
                raise Forbidden("A service key must name a tenant in the x-partywall-tenant header.")
        elif known.kind != "tenant":
            raise Unauthenticated("This key is for the admin port.")
        return self._caller(known.tenant or acting_for or "", acting_for, key=known)

    def sign_in(self, tenant: str, user: EndUser, acting_for: str | None) -> Caller:
        """Whom a token stands for, once it is verified."""
        return self._caller(tenant, acting_for, user=user)

    def authenticate_operator(self, key: str) -> Key:
        known = self._valid(digest_of(key))
        if known.kind not in ("admin", "viewer"):
            raise Unauthenticated("The admin port takes only admin and viewer keys.")
        return known

    def confirm(self, caller: Caller) -> None:
        """Raise if the caller's tenant is suspended or erased, or its key revoked."""
        if self._living(caller.tenant.name).status == "suspended":
            raise Forbidden("This tenant is suspended.", code="tenant_suspended")
        if caller.key:
            key = self._keys.get(caller.key.digest)
            if key is None or key.revoked_at is not None:
                raise Unauthenticated("The API key was revoked.")

    def take_used_keys(self) -> set[str]:
        """The ids of the keys used since this was last called."""
        used, self._used = self._used, set()
        return used

    async def follow(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Runs for ever. No further change is read while `on_change` runs."""
        while True:
            await asyncio.sleep(MIN_POLL_INTERVAL)
            await wait_at_most(self._hurry, POLL_INTERVAL)
            self._hurry.clear()
            this_poll, self._next_poll = self._next_poll, asyncio.Event()
            if await self.refresh():
                await on_change()
            this_poll.set()

    async def refresh(self) -> bool:
        """Read the store once. True if anything changed."""
        changes = None
        with self._health.attempt("read"):
            changes = await self._store.in_thread(self._store.changes_since, self._revision)
        if changes:
            self._apply(changes)
        return bool(changes)

    async def catch_up(self) -> None:
        """Wait, for a second at most, to learn of every change made before this call."""
        self._hurry.set()
        await wait_at_most(self._next_poll, 1)

    def _apply(self, changes: Changes) -> None:
        if changes.revision < self._revision:
            self._tenants.clear()
            self._keys.clear()
            self.prefixes, self.prefix_revision = (), 0
        self._revision = changes.revision
        self._tenants |= {tenant.name: tenant for tenant in changes.tenants}
        self._keys |= {key.digest: key for key in changes.keys}
        unchanged = changes.prefix_names - {prefix.name for prefix in changes.prefixes}
        self.prefixes = (*(each for each in self.prefixes if each.name in unchanged), *changes.prefixes)
        self.prefix_revision = changes.prefix_revision or self.prefix_revision

    def _caller(
        self, name: str, acting_for: str | None, *, key: Key | None = None, user: EndUser | None = None
    ) -> Caller:
        if acting_for not in (None, name):
            raise Forbidden("Only a service key may name another tenant in x-partywall-tenant.")
        tenant = self._living(name)
        return Caller(tenant=tenant, epoch=tenant.epoch_at(self.clock.now()), key=key, user=user)

    def _valid(self, digest: bytes) -> Key:
        key = self._keys.get(digest)
        if key is None:
            raise Unauthenticated("The API key is not valid.")
        if (status := key.status(time.time())) != "active":
            raise Unauthenticated(
                "The API key has expired." if status == "expired" else "The API key was revoked."
            )
        self._used.add(key.id)
        return key

    def _living(self, name: str) -> Tenant:
        tenant = self._tenants.get(name)
        if tenant is None or tenant.status == "erased":
            raise Forbidden("There is no such tenant.", code="unknown_tenant")
        return tenant
