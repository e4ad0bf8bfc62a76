"""The scope: the root of every private cache key."""

import hmac
import secrets
from dataclasses import InitVar, dataclass, field
from hashlib import sha256
from typing import NamedTuple

DEFAULT_CACHE_TTL = 600.0

_DERIVED = object()


@dataclass(frozen=True, slots=True)
class TenantPolicy:
    """All that a backend knows about a tenant."""

    name: str
    weight: float = 1.0
    cache_tokens: int | None = None  # None: an equal share; 0: no private reuse
    cache_ttl: float = DEFAULT_CACHE_TTL
    isolate_users: bool = False
    disk_tokens: int | None = None  # None: an equal share; 0: nothing on disk


# The plug-in gives all gateways' checks this one allowance. No tenant's name has brackets.
PROBE_TENANT = TenantPolicy("(verification)", cache_tokens=2048, cache_ttl=60)
_PROBE_SECRET = sha256(b"partywall verification").digest()  # public: a random salt hides each scope


@dataclass(frozen=True, slots=True)
class Narrowing:
    """What a request says about its cache. It can split a tenant's cache, never reach beyond it."""

    cache_salt: str | None = field(default=None, repr=False)
    prompt_cache_key: str | None = field(default=None, repr=False)
    user: str | None = field(default=None, repr=False)
    safety_identifier: str | None = field(default=None, repr=False)


class EndUser(NamedTuple):
    """One who has signed in. Unlike a request's `user`, this is nothing that a client can choose."""

    issuer: str
    name: str


@dataclass(frozen=True, slots=True)
class Scope:
    """Requests share private pages only if their scopes are equal. Only `derive_scope` makes one."""

    tenant: TenantPolicy
    digest: bytes = field(repr=False)
    tenant_tag: bytes = field(repr=False)  # stable and opaque: stands for the tenant outside this process
    single_use: bool
    # Apart from the digest, which upstreams are sent as a salt.
    page_secret: bytes = field(repr=False)  # names its pages
    disk_secret: bytes = field(repr=False)  # seals its tenant's pages
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _DERIVED:
            raise TypeError("a Scope comes only from derive_scope()")


def derive_scope(
    tenant: TenantPolicy,
    secret: bytes,
    *,
    epoch: int,
    model: str,
    narrowing: Narrowing,
    user: EndUser | None = None,
) -> Scope:
    """Derive the scope of one request. `model` names the model and its revision."""
    if len(secret) < 32:
        raise ValueError("a tenant's secret has at least 32 bytes")
    users = [narrowing.user, narrowing.safety_identifier] if tenant.isolate_users else [None, None]
    single_use = tenant.cache_tokens == 0 or (tenant.isolate_users and not (user or any(users)))
    nonce = secrets.token_hex(16) if single_use else None
    fields = ["scope", model, str(epoch), narrowing.cache_salt, narrowing.prompt_cache_key, *users, nonce]
    fields += user or ()  # last, so that a key's scope is the same as on a gateway of the first release
    return Scope(
        tenant,
        digest=_mac(secret, fields),
        tenant_tag=_mac(secret, ["tenant"]),
        single_use=single_use,
        page_secret=_mac(secret, ["page keys", *fields]),
        disk_secret=_mac(secret, ["disk tier"]),
        proof=_DERIVED,
    )


def probe_scope(tenant: TenantPolicy = PROBE_TENANT) -> Scope:
    """A new one for verification, which no tenant can have."""
    narrowing = Narrowing(cache_salt=secrets.token_hex(16))
    return derive_scope(tenant, _PROBE_SECRET, epoch=0, model="", narrowing=narrowing)


def _mac(secret: bytes, fields: list[str | None]) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    parts = [(text or "").encode(errors="surrogatepass") for text in fields]
    return hmac.digest(secret, b"".join(len(part).to_bytes(8) + part for part in parts), "sha256")
