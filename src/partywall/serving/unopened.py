"""Lets a command load a model as the server would, with no backend behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from partywall.config.models import ModelConfig
from partywall.core.admission import Capacity
from partywall.serving.loading import ModelFiles


@dataclass(frozen=True, slots=True)
class _NoBackend:
    capacity: Capacity


@dataclass(frozen=True, slots=True)
class Unopened:
    """Opens nothing. Rendering and measuring ask a backend only for its capacity."""

    window: int | None = None  # a server may have shortened the checkpoint's
    check_embedded: Callable[..., None] = lambda *_: None

    def generator(self, files: ModelFiles, *_: object) -> Any:
        return _NoBackend(Capacity(self.window or files.capacity.max_model_len, files.capacity.vocab_size))

    pooler = generator

    def provider(self, config: ModelConfig) -> Any:
        return _NoBackend(Capacity(self.window or cast(int, config.max_model_len)))
