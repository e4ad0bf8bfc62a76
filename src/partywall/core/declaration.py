"""How a gateway declares the shared prefixes to the vLLM plug-in, and proves that it is the operator's.

The signature covers a challenge that the replica draws anew at each start and after each declaration. So one
that was recorded is good for no replica again, and no clocks have to agree.
"""

import hmac
import json
import os
from collections.abc import Iterable
from typing import Any, Self

from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix

MIN_SECRET_LENGTH = 32
MAX_DECLARATION_LENGTH = 16 * 2**20  # some two million tokens
STALE = "the challenge is used up"  # a refusal: another gateway was quicker


def spell_prefixes(prefixes: Iterable[SharedPrefix]) -> str:
    entries = [(each.ids, None if each.audience is None else sorted(each.audience)) for each in prefixes]
    return json.dumps(entries, separators=(",", ":"))


def read_prefixes(text: str) -> tuple[SharedPrefix, ...]:
    """Raises ValueError or TypeError for what `spell_prefixes` would not have written."""
    return tuple(_prefix(ids, audience) for ids, audience in json.loads(text))


def _prefix(ids: Any, audience: Any) -> SharedPrefix:
    if not _is_list_of(int, ids) or not (audience is None or _is_list_of(str, audience)):
        raise ValueError("not a list of token ids and a list of names")
    return SharedPrefix(tuple(ids), None if audience is None else frozenset(audience))


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


class Signer:
    """Holds the secret that gateways and replicas have in common."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode(errors="surrogateescape")

    @classmethod
    def from_environment(cls, variable: str | None) -> Self | None:
        if variable is None:
            return None
        secret = os.environ.get(variable, "").strip()
        # The name isn't quoted: it may be a secret that was put there by mistake.
        if len(secret) < MIN_SECRET_LENGTH:
            raise SetupError(
                "prefix_secret_env must name an environment variable that holds a secret of at least "
                f"{MIN_SECRET_LENGTH} characters, such as one from `openssl rand -hex 32`"
            )
        return cls(secret)

    def sign(self, challenge: str, text: str) -> str:
        return self._mac("declaration", challenge, text)

    def has_signed(self, signature: str, challenge: str, text: str) -> bool:
        return signature.isascii() and hmac.compare_digest(signature, self.sign(challenge, text))

    def fingerprint(self, text: str) -> str:
        """Tells a gateway which declaration a replica holds, and others nothing."""
        return self._mac("fingerprint", text)

    def _mac(self, *fields: str) -> str:
        return hmac.digest(self._secret, json.dumps(fields).encode(), "sha256").hex()
