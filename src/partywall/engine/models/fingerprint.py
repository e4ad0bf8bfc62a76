"""One hash of all that decides the bits of a page, apart from its tokens."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from partywall.engine.kernels import host

_LIBRARIES = ("numba", "llvmlite", "numpy")


def fingerprint(weights_digest: bytes, *settings: object) -> bytes:
    """`settings` are the model's shape and how it is stored and run, each with a repr that says it all."""
    folders = (Path(host.__file__).parent, Path(__file__).parent)
    code = [path.read_text() for folder in folders for path in sorted(folder.rglob("*.py"))]
    parts = (weights_digest, settings, code, [version(name) for name in _LIBRARIES], host.TARGET)
    return sha256(repr(parts).encode()).digest()
