"""Rotary position embeddings: default, linear, llama3, YaRN and LongRoPE."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.models.settings import Settings

ORIGINAL = "original_max_position_embeddings"

# What each type must be given, and what it may be given.
_PARAMETERS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, {ORIGINAL}),
    "yarn": (
        {"factor"},
        {ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
    "longrope": ({"short_factor", "long_factor"}, {ORIGINAL, "factor", "attention_factor"}),
}


def stated_rope(settings: Settings) -> dict[str, Any]:
    """Its parameters, for a family that has one for all layers. The first name is the older."""
    return dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})


def stated_rope_of(settings: Settings, layer_type: str, *, is_scaled: bool) -> dict[str, Any]:
    """For a family that has one for each type of layer. The older `rope_scaling` applies if `is_scaled`."""
    own = (settings.get("rope_parameters") or {}).get(layer_type) or {}
    return {**own, **(settings.get("rope_scaling") or {})} if is_scaled else dict(own)


class Rope:
    def __init__(self, settings: Settings, stated: Mapping[str, Any], *, dims: int, theta_key: str) -> None:
        """It turns the first `dims` of each head. `theta_key` is where older configs keep the base."""
        given = {key: value for key, value in stated.items() if value is not None}
        older_name = given.pop("type", "default")
        self._kind = kind = given.pop("rope_type", older_name)
        theta = given.pop("rope_theta", None) or settings.number(theta_key)
        if dims % 2:
            raise settings.refusal(f"its head_dim is {dims}")
        if kind not in _PARAMETERS:
            raise settings.refusal(f"its rope_type is {kind}")
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        required, optional = _PARAMETERS[kind]
        if missing := sorted(required - given.keys()):
            raise settings.refusal(f"its {kind} RoPE lacks {missing[0]}")
        if unknown := sorted(given.keys() - required - optional):
            raise settings.refusal(f"its {kind} RoPE sets {unknown[0]}")
        if kind == "longrope" and {np.shape(given[key]) for key in required} != {(dims // 2,)}:
            raise settings.refusal(f"its short_factor and long_factor are not {dims // 2} numbers each")

        self._dims, self._longest = dims, settings.size("max_position_embeddings")
        self._parameters = {"rope_theta": theta, ORIGINAL: settings.size(ORIGINAL, self._longest), **given}

    @property
    def short_window(self) -> int | None:
        """LongRoPE has one set of frequencies for sequences up to this length, and one for longer ones."""
        return self._parameters[ORIGINAL] if self._kind == "longrope" else None

    def table(self, positions: int) -> NDArray[np.float32]:
        """Each position's cosines, then its sines. Angles are rounded to float32, as they were in training.

        LongRoPE's set is chosen by the window, since a sequence's cached keys couldn't follow a change.
        """
        rope, dims = self._parameters, self._dims
        exponents = np.arange(0, dims, 2, dtype=np.float32) / np.float32(dims)
        periods = (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, gain = 1 / periods, 1.0
        if self._kind == "longrope":
            factors = rope["long_factor" if positions > rope[ORIGINAL] else "short_factor"]
            frequencies, gain = 1 / (np.array(factors, np.float32) * periods), self._longrope_gain()
        elif self._kind != "default":
            # These slow each frequency by the factor, leave it alone, or blend the two.
            slowed: NDArray[Any] | float = 1.0
            if self._kind == "llama3":
                turns = rope[ORIGINAL] * frequencies / (2 * math.pi)
                slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
            elif self._kind == "yarn":
                slowed, gain = _yarn_ramp(rope, dims), _yarn_gain(rope)
            frequencies = frequencies / rope["factor"] * slowed + frequencies * (1 - slowed)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
        table: NDArray[np.float32] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return table * np.float32(gain)

    def _longrope_gain(self) -> float:
        rope = self._parameters
        factor = max(rope.get("factor", self._longest / rope[ORIGINAL]), 1)
        return float(rope.get("attention_factor", math.sqrt(1 + math.log(factor, rope[ORIGINAL]))))


def _ramp(values: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    return np.asarray((values - low) / ((high - low) or 0.001)).clip(0, 1)


def _yarn_ramp(rope: Mapping[str, Any], head_dim: int) -> NDArray[Any]:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(rope[ORIGINAL] / (times * 2 * math.pi), rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2, dtype=np.float32), max(low, 0), min(high, head_dim - 1))


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
