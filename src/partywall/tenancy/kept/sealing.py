"""Names and encrypts one owner's records, under keys that go when the tenant's secret does."""

import hmac
import os
from collections.abc import Sequence

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_LABEL = b"partywall kept responses 1"
_NONCE_BYTES = 12


class Sealer:
    def __init__(self, secret: bytes, owner: Sequence[str]) -> None:
        """`owner` names an end user of the tenant, or is empty for the tenant as a whole."""
        if len(secret) < 32:
            raise ValueError("a tenant's secret has at least 32 bytes")
        keys = HKDF(SHA256(), length=64, salt=None, info=_LABEL + orjson.dumps(owner)).derive(secret)
        self._naming_key = keys[:32]
        self._cipher = AESGCM(keys[32:])

    def name(self, *words: str) -> str:
        return hmac.digest(self._naming_key, orjson.dumps(words), "sha256").hex()

    def seal(self, name: str, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, name.encode())

    def open(self, name: str, sealed: bytes) -> bytes | None:
        """None unless this owner sealed just these bytes under this name."""
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            return None
