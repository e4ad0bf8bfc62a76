"""API keys. Only a hash of each is kept."""

import secrets
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from partywall.tenancy.times import timestamp

# A service key acts for the tenant that each request names. The last two open only the admin port.
KeyKind = Literal["tenant", "service", "admin", "viewer"]


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    digest: bytes = field(repr=False)
    kind: KeyKind
    tenant: str | None
    label: str
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    last_used_at: float | None

    def status(self, now: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"

    def describe(self, now: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "tenant": self.tenant,
            "label": self.label,
            "status": self.status(now),
            "created": timestamp(self.created_at),
            "expires": self.expires_at and timestamp(self.expires_at),
            "last_used": self.last_used_at and timestamp(self.last_used_at),
        }


def new_key() -> str:
    return f"pw-{secrets.token_hex(24)}"


def digest_of(key: str) -> bytes:
    # A key has 192 random bits, so a slow or salted hash would add nothing.
    return sha256(key.encode(errors="replace")).digest()


def id_of(key: str) -> str:
    """Names a key in lists and logs, and holds no part of it."""
    return f"key_{digest_of(key)[:8].hex()}"
