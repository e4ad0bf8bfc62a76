"""Reads a config.json strictly. A setting that changes the arithmetic is honoured, or refused by name."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError
from partywall.engine.kernels.attention.scratch import MAX_HEAD_DIM, MAX_QUERIES
from partywall.engine.models.weights import unsupported

GLOBAL, LOCAL = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class Shape:
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float

    @property
    def queries(self) -> int:
        """The width of all query heads."""
        return self.heads * self.head_dim

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.queries, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim


class Settings:
    def __init__(
        self, checkpoint: Checkpoint, defaults: Mapping[str, Any], spellings: Mapping[str, str]
    ) -> None:
        """`spellings` are a family's own names for the usual keys."""
        self.checkpoint = checkpoint
        stated = checkpoint.config
        respelled = {usual: stated[own] for usual, own in spellings.items() if own in stated}
        self._values = {**defaults, **respelled, **stated}

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise self.refusal(f"its config has no usable {key}")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.get(key) else None

    def number(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.refusal(f"its config has no usable {key}")
        return value

    def one_of(self, key: str, known: Collection[Any]) -> Any:
        if (value := self.get(key)) not in list(known):
            raise self.refusal(f"it sets {key} to {str(value)[:60]}")
        return value

    def shape(self, epsilon_key: str) -> Shape:
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        head_dim, kv_heads = self.size("head_dim", hidden // heads), self.size("num_key_value_heads", heads)
        if head_dim > MAX_HEAD_DIM:
            raise self.refusal(f"its head_dim is {head_dim}")
        if heads % kv_heads or heads // kv_heads > MAX_QUERIES:
            raise self.refusal(f"its num_key_value_heads is {kv_heads}, for {heads} heads")
        return Shape(
            vocab_size=self.size("vocab_size"),
            hidden=hidden,
            intermediate=self.size("intermediate_size"),
            layers=self.size("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_epsilon=self.number(epsilon_key),
        )

    def layer_types(
        self, is_local: Callable[[int], bool] = lambda _: False, *, known: Collection[str] = (GLOBAL, LOCAL)
    ) -> list[str]:
        """Each layer's kind of attention. `is_local` is the rule for a config that doesn't list them."""
        layers, kinds = range(self.size("num_hidden_layers")), self.get("layer_types")
        if kinds is None:
            return [LOCAL if is_local(layer) else GLOBAL for layer in layers]
        if not isinstance(kinds, list) or len(kinds) != len(layers):
            raise self.refusal("its layer_types are not one for each layer")
        if unknown := [kind for kind in kinds if kind not in list(known)]:
            raise self.refusal(f"its layer_types include {unknown[0]}")
        return kinds

    def refusal(self, what: str) -> SetupError:
        return unsupported(self.checkpoint, what)
