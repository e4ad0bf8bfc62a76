"""Encrypts a page for the disk, under a key that goes when its tenant's secret does."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from partywall.core.scope import Scope

_NONCE_BYTES = 12
_TAG_BYTES = 16
SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES


class PageSealer:
    def __init__(self, fingerprint: bytes) -> None:
        """`fingerprint` covers all that decides a page's bits, apart from its tokens."""
        self._fingerprint = fingerprint

    def seal(self, scope: Scope, key: bytes, page: memoryview) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + _cipher(scope, key).encrypt(nonce, page, self._context(scope, key))

    def open(self, scope: Scope, key: bytes, sealed: bytes) -> bytes | None:
        """None unless this scope sealed just these bytes, under this key and fingerprint."""
        nonce, rest = sealed[:_NONCE_BYTES], memoryview(sealed)[_NONCE_BYTES:]
        try:
            return _cipher(scope, key).decrypt(nonce, rest, self._context(scope, key))
        except (InvalidTag, ValueError):
            return None

    def _context(self, scope: Scope, key: bytes) -> bytes:
        return self._fingerprint + scope.digest + key


def _cipher(scope: Scope, key: bytes) -> AESGCM:
    """One for each page, since GCM allows a key only so many random nonces."""
    return AESGCM(HKDFExpand(SHA256(), length=32, info=key).derive(scope.disk_secret))
