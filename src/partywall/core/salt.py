"""The `cache_salt` that a gateway sends to the vLLM plug-in: a scope, and what the cache must know of it."""

import math
import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Self

from partywall.core.partition import divide
from partywall.core.prefixes import SharedPrefix
from partywall.core.scope import Scope, TenantPolicy

_TAG_BYTES = 12
_NO_AUDIENCE = bytes(_TAG_BYTES)
_EQUAL_SHARE = -1
_MAX_TOKENS = 2**63 - 1

# vLLM takes at most 128 characters, without "@", "/" or "\".
_VERSION = "pw1."
_LAYOUT = struct.Struct(f">{_TAG_BYTES}s32s{_TAG_BYTES}sqqId")
_FORM = re.compile(f"{re.escape(_VERSION)}([A-Za-z0-9_-]{{{_LAYOUT.size * 4 // 3}}})")


def audience_tag(tenant: str) -> bytes:
    """Stands for a tenant's name in an audience. The gateway and the plug-in each work it out alone."""
    return sha256(b"partywall audience " + tenant.encode()).digest()[:_TAG_BYTES]


@dataclass(frozen=True, slots=True)
class Demand:
    """What all tenants ask of a cache together.

    Every salt carries it, so any request after a tenant is added shrinks the shares of idle tenants too.
    """

    set_tokens: int  # the sum of the allowances that are set
    equal_shares: int  # how many tenants have none set

    def allowance(self, cache_tokens: int | None, retained: int, page_size: int) -> int:
        """One tenant's part of `retained` pages."""
        set_pages = self.set_tokens // page_size
        if cache_tokens is None:
            return divide(retained, {"set": set_pages, "rest": None})["rest"] // max(1, self.equal_shares)
        own = cache_tokens // page_size
        return divide(retained, {"own": own, "others": max(0, set_pages - own)})["own"]


@dataclass(frozen=True, slots=True)
class Salt:
    tenant: bytes = field(repr=False)
    digest: bytes = field(repr=False)
    audience: bytes | None = field(repr=False)  # None reads only the prefixes that are for all
    cache_tokens: int | None
    demand: Demand
    ttl: float  # 0 for a request whose pages are not kept, as in a single-use scope

    def encode(self) -> str:
        packed = _LAYOUT.pack(
            self.tenant,
            self.digest,
            self.audience or _NO_AUDIENCE,
            _EQUAL_SHARE if self.cache_tokens is None else min(self.cache_tokens, _MAX_TOKENS),
            min(self.demand.set_tokens, _MAX_TOKENS),
            self.demand.equal_shares,
            self.ttl,
        )
        return _VERSION + urlsafe_b64encode(packed).decode()

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """None for anything that `encode` would not have written."""
        form = _FORM.fullmatch(text or "")
        if form is None:
            return None
        tenant, digest, audience, tokens, set_tokens, shares, ttl = _LAYOUT.unpack(urlsafe_b64decode(form[1]))
        if tokens < _EQUAL_SHARE or set_tokens < 0 or not 0 <= ttl < math.inf:
            return None
        return cls(
            tenant,
            digest,
            None if audience == _NO_AUDIENCE else audience,
            None if tokens == _EQUAL_SHARE else tokens,
            Demand(set_tokens, shares),
            ttl,
        )


class Salter:
    """Makes the salts of one model. Build a new one when its tenants or prefixes change."""

    def __init__(self, tenants: Sequence[TenantPolicy], prefixes: Iterable[SharedPrefix]) -> None:
        self._demand = Demand(
            sum(tenant.cache_tokens or 0 for tenant in tenants),
            sum(tenant.cache_tokens is None for tenant in tenants),
        )
        # A name can be guessed from its tag, so only tenants that need one send it.
        self._audiences = {name: audience_tag(name) for prefix in prefixes for name in prefix.audience or ()}

    def salt(self, scope: Scope, *, keeps: bool = True) -> str:
        """Unless it `keeps`, the request reads its scope's pages and leaves none of its own."""
        return Salt(
            scope.tenant_tag[:_TAG_BYTES],
            scope.digest,
            self._audiences.get(scope.tenant.name),
            scope.tenant.cache_tokens,
            self._demand,
            scope.tenant.cache_ttl if keeps and not scope.single_use else 0.0,
        ).encode()
