"""Reads a checkpoint's tensors strictly: each is there, has its shape, and is used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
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

    def beside(self, name: str) -> "Tensors":
        """Those with the same prefix as `name`. A checkpoint with a head has one, such as "model."."""
        found = min((each for each in self._files if f".{each}".endswith(f".{name}")), key=len, default=name)
        return Tensors(self, found.removesuffix(name))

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


class Dense(NamedTuple):
    """Of a linear layer, as [output, input], or of a layer norm."""

    weight: NDArray[Any]
    bias: NDArray[Any]  # zeros, if the layer has none

    @classmethod
    def join(cls, parts: Sequence["Dense"]) -> "Dense":
        """Layers that read the same rows, side by side."""
        return cls(
            np.concatenate([part.weight for part in parts]), np.concatenate([part.bias for part in parts])
        )

    def halves(self) -> tuple["Dense", "Dense"]:
        half = len(self.bias) // 2
        return Dense(self.weight[:half], self.bias[:half]), Dense(self.weight[half:], self.bias[half:])


@dataclass(frozen=True)
class Tensors:
    """The tensors of one module, by their names within it."""

    weights: Weights
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    @property
    def root(self) -> "Tensors":
        """Where a head's are."""
        return Tensors(self.weights)

    def under(self, name: str) -> "Tensors":
        return Tensors(self.weights, f"{self.prefix}{name}.")

    def weight(self, name: str, *shape: int) -> NDArray[Any]:
        return self.weights.take(f"{self.prefix}{name}.weight", *shape)

    def dense(self, name: str, outputs: int, *inputs: int, bias: bool = True) -> Dense:
        weight = self.weight(name, outputs, *inputs)
        if not bias:
            return Dense(weight, np.zeros(outputs, np.float32))
        return Dense(weight, self.weights.take(f"{self.prefix}{name}.bias", outputs))

    def norm(self, name: str, width: int, *, bias: bool = True) -> Dense:
        if f"{name}.gamma" in self:  # as TensorFlow named them
            return Dense(
                *(self.weights.take(f"{self.prefix}{name}.{part}", width) for part in ("gamma", "beta"))
            )
        return self.dense(name, width, bias=bias)
