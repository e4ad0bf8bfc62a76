"""Rotary position embeddings: default, linear, llama3 and YaRN."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ORIGINAL = "original_max_position_embeddings"

# What each type must be given, and what it may be given.
SETTINGS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, {_ORIGINAL}),
    "yarn": (
        {"factor"},
        {_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
}


def rotation_table(rope: Mapping[str, Any], head_dim: int, positions: int) -> NDArray[np.float32]:
    """Each position's cosines, then its sines. Angles are rounded to float32, as they were in training."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    gain = 1.0
    if rope["rope_type"] != "default":
        # A scaled type slows each frequency by the factor, leaves it alone, or blends the two.
        slowed: NDArray[Any] | float = 1.0
        if rope["rope_type"] == "llama3":
            turns = rope[_ORIGINAL] * frequencies / (2 * math.pi)
            slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
        elif rope["rope_type"] == "yarn":
            slowed, gain = _yarn_ramp(rope, head_dim), _yarn_gain(rope)
        frequencies = frequencies / rope["factor"] * slowed + frequencies * (1 - slowed)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    table: NDArray[np.float32] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return table * np.float32(gain)


def _ramp(values: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    return np.asarray((values - low) / ((high - low) or 0.001)).clip(0, 1)


def _yarn_ramp(rope: Mapping[str, Any], head_dim: int) -> NDArray[Any]:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(rope[_ORIGINAL] / (times * 2 * math.pi), rope["rope_theta"])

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
