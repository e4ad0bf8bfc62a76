"""The timing test: a one-sided, two-sample Kolmogorov-Smirnov test that hits are faster than misses.

The method is from Gu et al., "Auditing Prompt Caching in Language Model APIs" (ICML 2025).
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Sequence

ALPHA = 1e-8
FIRST_LOOK = 20
REQUIRED_D = 0.5  # a test that could have missed this effect clears nothing


def ks_test(hits: Sequence[float], misses: Sequence[float]) -> tuple[float, float]:
    """The statistic D and its p-value."""
    from scipy.stats import ks_2samp

    with warnings.catch_warnings():
        # On large unequal arms SciPy announces that it falls back to the asymptotic p-value.
        warnings.simplefilter("ignore", RuntimeWarning)
        result = ks_2samp(hits, misses, alternative="greater")
    return float(result.statistic), float(result.pvalue)


def lead(hits: Sequence[float], misses: Sequence[float]) -> int:
    """The most by which hits outnumber misses below any one time. With n in each arm, it is n times D."""
    ordered = sorted(misses)
    leads = (rank - bisect_right(ordered, time) for rank, time in enumerate(sorted(hits), 1))
    return max([0, *leads])


def lead_needed(samples: int, alpha: float) -> int:
    """The smallest significant lead with `samples` in each arm, or `samples + 1` if none is."""
    p_value = 1.0
    for k in range(1, samples + 1):
        p_value *= (samples - k + 1) / (samples + k)  # C(2n, n - k) / C(2n, n)
        if p_value < alpha:
            return k
    return samples + 1


def looks(samples: int) -> list[int]:
    """The arm sizes at which a run is tested. Each is one more repeat to correct for, so they are few."""
    sizes, size = [], FIRST_LOOK
    while size < samples:
        sizes.append(size)
        size += size // 2
    return [*sizes, samples]


def smallest_d(samples: int, alpha: float) -> float | None:
    """The smallest D that one test at `alpha` calls significant. None if the arms are too short for any."""
    needed = lead_needed(samples, alpha)
    return needed / samples if needed <= samples else None


def samples_needed(d: float, alpha: float, *, interim_looks: bool = True) -> int:
    """The arm size from which on a run could see an effect of `d`, with `alpha` divided among its looks."""

    def too_few(samples: int) -> bool:
        return lead_needed(samples, alpha / len(looks(samples)) if interim_looks else alpha) > d * samples

    # A lead is a whole number, so a size that is enough can be followed by one that is not.
    ample = int(2 * -math.log(alpha) / d**2)
    return 1 + next(samples for samples in range(ample, 0, -1) if too_few(samples))
