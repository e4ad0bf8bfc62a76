"""Finds the caller of a request, by its key or its token."""

from functools import partial
from typing import TYPE_CHECKING

from starlette.datastructures import Headers

from partywall.config.sign_in import OidcConfig
from partywall.core.errors import Forbidden, Unauthenticated
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.callers import Caller
from partywall.tenancy.service import Tenancy

if TYPE_CHECKING:
    from partywall.http.transport.issuer import Issuer


class Credentials:
    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._issuer: Issuer | None = None

    async def check(self, config: OidcConfig | None) -> None:
        """Raises if it names another issuer, whose keys can't be had: that would lock all users out."""
        if config and not (self._issuer and self._issuer.has_keys_for(config)):
            from partywall.http.transport.issuer import fetch_key_set

            await fetch_key_set(config)

    async def trust(self, config: OidcConfig | None) -> None:
        """Take the tokens of this issuer from now on, and of no other."""
        old, new = self._issuer, None
        if old and config and old.has_keys_for(config):
            old.amend(config)
            return
        if config:
            from partywall.http.transport.issuer import Issuer  # late, since it brings an HTTP client

            new = Issuer(config, lambda why: self._tenancy.alert(AlertRecord("issuer_unavailable", why)))
            await new.start()
        self._issuer = new
        if old:
            await old.close()

    async def caller(self, headers: Headers) -> Caller:
        directory, secret = self._tenancy.directory, api_key(headers)
        # Two of these, as when a back end adds its own to a user's, name no tenant.
        acting_for = ",".join(headers.getlist("x-partywall-tenant")) or None
        if self._issuer and "." in secret:  # which a JWT has, and no key
            find = partial(directory.sign_in, *await self._issuer.verify(secret), acting_for)
        else:
            find = partial(directory.authenticate, secret, acting_for)
        try:
            return find()
        except (Unauthenticated, Forbidden):
            await directory.catch_up()  # the key or the tenant may have been made a moment ago
            return find()


def api_key(headers: Headers) -> str:
    """A Bearer key comes first, since a proxy may add an x-api-key of its own."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    key = key.strip() if scheme.lower() == "bearer" else ""
    if not (key := key or headers.get("x-api-key", "").strip()):
        raise Unauthenticated("Send an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
    return key
