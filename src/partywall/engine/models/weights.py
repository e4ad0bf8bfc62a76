"""Reads a checkpoint's tensors strictly: each is there, has its shape, and is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError


def unsupported(checkpoint: Checkpoint, what: str) -> SetupError:
    return SetupError(
        f"the embedded engine can't run {checkpoint.source}: {what}. "
        "Run it on vLLM, SGLang or llama.cpp, and name that server under `upstream`"
    )


class Weights:
    def __init__(self, checkpoint: Checkpoint, subfolder: str = "", *, hashed: bool = False) -> None:
        self._checkpoint = checkpoint
        self._hash = sha256() if hashed else None
        index = checkpoint.read_json(str(Path(subfolder, "model.safetensors.index.json")))
        self._files: dict[str, Path] = {}
        for name in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
            path = checkpoint.folder / subfolder / name
            if not path.is_file():
                raise unsupported(checkpoint, f"it has no {Path(subfolder, name)}")
            with self._open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self._unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def digest(self) -> bytes:
        """Of the tensors taken so far, as they were read: a file can change under its name at any time."""
        if self._hash is None:
            raise RuntimeError("these weights were not hashed")
        return self._hash.digest()

    def size(self, bits_of: Callable[[str], float | None]) -> int:
        """The bytes that the tensors take once loaded. `bits_of` a name is None if it stays as stored."""
        total = 0.0
        for name, path in self._files.items():
            with self._open(path) as file:
                tensor = file.get_slice(name)
                stored_bits = 32 if tensor.get_dtype() == "F32" else 16
                total += prod(tensor.get_shape()) * (bits_of(name) or stored_bits) / 8
        return round(total)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._files:
            raise unsupported(self._checkpoint, f"the tensor {name} is missing")
        with self._open(self._files[name]) as file:
            return tuple(file.get_slice(name).get_shape())

    def take(self, name: str, *shape: int) -> NDArray[Any]:
        if (found := self.shape(name)) != shape:
            raise unsupported(
                self._checkpoint, f"the tensor {name} is {found}, where its config implies {shape}"
            )
        self._unused.discard(name)
        # Opened anew each time, so that the mapped file doesn't stay resident beside our copy.
        with self._open(self._files[name]) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32"):
                raise unsupported(self._checkpoint, f"the tensor {name} is stored as {dtype}")
            tensor: NDArray[Any] = file.get_tensor(name)
        if self._hash:
            self._hash.update(f"{name} {dtype} {shape}".encode())
            self._hash.update(tensor.view("uint8").data)
        return tensor

    def finish(self, *harmless: str) -> None:
        """Refuse a tensor that nothing took, unless it matches one of the `harmless` patterns."""
        for name in sorted(self._unused):
            if not any(fnmatch(name, pattern) for pattern in harmless):
                raise unsupported(self._checkpoint, f"the tensor {name} is surplus")

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="np") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise SetupError(f"can't read {path} ({error}): fetch the file again") from None
