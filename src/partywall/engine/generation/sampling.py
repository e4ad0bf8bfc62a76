"""Chooses a sequence's next token. It sees one row of logits, and has a random generator of its own."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from partywall.core.jobs import Logprob, Sampling

Logits = NDArray[np.float32]

_GREEDY_BELOW = 1e-5
_BLOCK = 256


class Sampler:
    def __init__(
        self, settings: Sampling, prompt: Iterable[int], eos_ids: frozenset[int], stream: int
    ) -> None:
        """With a seed, `stream` gives each of a prompt's `n` choices its own random numbers."""
        self._settings = settings
        self._end_ids = list(settings.end_ids(eos_ids))
        self._random = np.random.default_rng(
            None if settings.seed is None else [settings.seed % 2**64, stream]
        )
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._output: Counter[int] = Counter()
        self._count = 0
        penalties = settings.presence_penalty, settings.frequency_penalty, settings.repetition_penalty - 1
        self._adjusts = any((*penalties, settings.logit_bias, settings.min_tokens))

    def choose(self, logits: Logits, forbidden: NDArray[np.bool_] | None = None) -> int:
        if self._adjusts or forbidden is not None:
            logits = self._adjusted(logits)
        if forbidden is not None:
            logits[forbidden] = -np.inf
        greedy = self._settings.temperature < _GREEDY_BELOW
        token = int(logits.argmax()) if greedy else self._draw(logits)
        self._seen.add(token)
        self._output[token] += 1
        self._count += 1
        return token

    def _adjusted(self, logits: Logits) -> Logits:
        settings = self._settings
        logits = logits.copy()
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        if settings.repetition_penalty != 1:
            seen = list(self._seen)
            logits[seen] *= np.where(
                logits[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty
            )
        if self._output and (settings.presence_penalty or settings.frequency_penalty):
            counts = np.fromiter(self._output.values(), np.float32)
            logits[list(self._output)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if self._count < settings.min_tokens:
            logits[self._end_ids] = -np.inf
        return logits

    def _draw(self, logits: Logits) -> int:
        settings = self._settings
        weights = np.exp((logits - logits.max()) / np.float32(settings.temperature))  # the likeliest is 1
        if settings.min_p:
            weights[weights < settings.min_p] = 0
        if not 0 < settings.top_k < len(weights) and settings.top_p == 1:
            return _pick(weights, self._random.random())

        if 0 < settings.top_k < len(weights):
            candidates = _likeliest(weights, settings.top_k)
            mass = float(weights[candidates].sum())
        else:
            # Tokens below this floor hold less than 1 - top_p between them, so they need no sorting.
            mass = float(weights.sum())
            candidates = np.flatnonzero(weights >= (1 - settings.top_p) * mass / len(weights))
            candidates = candidates[np.argsort(-weights[candidates])]
        kept = np.searchsorted(weights[candidates].cumsum(dtype=np.float64), settings.top_p * mass) + 1
        return int(candidates[_pick(weights[candidates[:kept]], self._random.random())])


def logprob(logits: Logits, token: int, alternatives: int, *, ranked: bool = False) -> Logprob:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    top = tuple((int(n), float(values[n])) for n in _likeliest(logits, alternatives)) if alternatives else ()
    rank = 1 + int(np.count_nonzero(logits > logits[token])) if ranked else None
    return Logprob(token, float(values[token]), top, rank)


def _likeliest(values: Logits, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first, and the lower index first among equals."""
    count = min(count, len(values))
    found = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return found[np.argsort(-values[found], kind="stable")][:count]


def _pick(weights: Logits, fraction: float) -> int:
    """The index at `fraction` of the total weight. Two short running sums are cheaper than one long one."""
    block, fraction = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), fraction)
    return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], fraction)[0]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The index at `fraction` of the total, which never has weight 0, and how far into it that falls."""
    ends = weights.cumsum(dtype=np.float64)
    target = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, target, side="right"))
    return index, max(0.0, 1 - (ends[index] - target) / float(weights[index]))
