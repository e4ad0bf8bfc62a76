"""Keyed sketches of a prompt: a fixed size, no token ids, and enough to tell how far apart two are."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from partywall.core.scope import Narrowing

SHINGLE = 4
_SHINGLE_BITS = 512
_HALF = np.uint64(32)
_TO_BIT = np.uint64(64 - 9)  # the top nine bits of a hash choose one of the 512


@dataclass(frozen=True, slots=True, repr=False)
class Sketch:
    """`shingles` is an odd sketch: each run of SHINGLE tokens flips one bit.

    What two prompts share cancels, wherever it stands and however long it is. So the number of bits in
    which they differ, their distance, counts the shingles that only one of them has.
    """

    shingles: int
    length: int
    digest: bytes  # equal only for equal prompts
    user: bytes | None
    salt: int  # one byte, which is enough to notice that salts keep changing


def distance_of(differing_tokens: int) -> int:
    """The most that two prompts can be apart if they differ in one span of this many tokens."""
    return 2 * (differing_tokens + SHINGLE - 1)


def differing_tokens(distance: int) -> int:
    return max(1, distance // 2 - SHINGLE + 1) if distance else 0


def end_user(narrowing: Narrowing) -> str | None:
    return narrowing.safety_identifier or narrowing.user or None


class Sketcher:
    def __init__(self, key: bytes) -> None:
        self._hasher = blake2b(key=key, digest_size=8)
        multipliers = np.frombuffer(blake2b(key=key, digest_size=32).digest(), np.uint64) | 1
        self._left, self._right, *self._mixers = multipliers

    def user(self, narrowing: Narrowing) -> bytes | None:
        name = end_user(narrowing)
        return self._hash(name.encode(errors="surrogatepass")) if name else None

    def sketch(self, prompts: Sequence[Sequence[int]], narrowing: Narrowing) -> list[Sketch]:
        user = self.user(narrowing)
        salt = self._hash(ascii((narrowing.cache_salt, narrowing.prompt_cache_key)).encode())[0]
        sketches = []
        for ids in prompts:
            # Faster than NumPy's conversion. The zeros put a token at either end into four shingles too.
            packed = struct.pack(f"<12x{len(ids)}I12x", *ids)
            sketches.append(Sketch(self._shingles(packed), len(ids), self._hash(packed), user, salt))
        return sketches

    def _shingles(self, packed: bytes) -> int:
        # Each shingle is read as two overlapping views of token pairs.
        pairs = np.ndarray(len(packed) // 4 - 1, "<u8", packed, strides=4)
        hashes = pairs[:-2] * self._left + pairs[2:] * self._right
        # That sum is linear, so under some keys evenly spaced ids would crowd into a few bits and cancel.
        for mixer in self._mixers:
            hashes ^= hashes >> _HALF
            hashes *= mixer
        flips = np.bincount((hashes >> _TO_BIT).view(np.int64), minlength=_SHINGLE_BITS)
        return int.from_bytes(np.packbits(flips.astype(np.uint8) & 1).tobytes())

    def _hash(self, data: bytes) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(data)
        return hasher.digest()
