"""Whether one party's prompt makes another's hit a cache. The caller brings the transport.

A trial is a priming request and then a probe. In the hit arm the probe repeats the first 95% of the priming
prompt. In the miss arm the priming prompt is a decoy, so the arms differ in nothing but that overlap.

An engine keeps the state of sliding-window and recurrent layers only near the end of a prompt. There a probe
hits only if it holds the whole priming prompt, by repeating it or by continuing it. A recurrent state may be
saved only once a second prompt has reached it, so that it takes two primes.
"""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from partywall.audit.significance import ALPHA, ks_test, lead, lead_needed, looks

SHARED_FRACTION = 0.95
CHANCE_OVERLAP = 4  # two random prompts never open with more items in common than this
COUNT_TRIALS = 3

Item = TypeVar("Item")  # a word or a token id


@dataclass(frozen=True)
class Reading:
    seconds: float
    cached_tokens: int | None = None  # None: not reported


Send = Callable[[list[Item]], Awaitable[Reading]]


@dataclass
class Comparison:
    """The two arms of one experiment, and what they show."""

    prompt_length: int
    shared_fraction: float
    samples: int  # planned for each arm; the run stops once the rest can't change the result
    alpha: float  # for each look
    opening: Reading  # a probe that shares only a chance opening with an earlier one
    hits: list[Reading] = field(default_factory=list)
    misses: list[Reading] = field(default_factory=list)
    by_timing: bool = False

    @property
    def baseline_tokens(self) -> int:
        """What is cached whatever the prompt: a declared prefix, or the head of a chat template."""
        return max(reading.cached_tokens or 0 for reading in (self.opening, *self.misses))

    def counts_as_hit(self, reading: Reading) -> bool:
        return (reading.cached_tokens or 0) >= self.baseline_tokens + self.prompt_length / 4

    @property
    def counted_hits(self) -> int:
        return sum(map(self.counts_as_hit, self.hits))

    @property
    def by_counts(self) -> bool:
        return self.counted_hits >= 2

    @property
    def shared(self) -> bool:
        return self.by_counts or self.by_timing

    @property
    def seconds(self) -> tuple[list[float], list[float]]:
        return [hit.seconds for hit in self.hits], [miss.seconds for miss in self.misses]

    @property
    def smallest_d(self) -> float | None:
        """The smallest D that the planned run calls significant. None if it is too short for any."""
        needed = lead_needed(self.samples, self.alpha)
        return needed / self.samples if needed <= self.samples else None


async def compare(
    prime: Send[Item],
    probe: Send[Item],
    fresh: Callable[[], list[Item]],
    *,
    samples: int,
    alpha: float = ALPHA,
    shared_fraction: float = SHARED_FRACTION,
    trust_counts: bool = False,
    continues: bool = False,
    primes: int = 1,
) -> Comparison:
    """Runs shuffled trials, up to `samples` in each arm. `fresh` makes random prompts of one length.

    With `trust_counts`, a hit that `cached_tokens` shows ends the run without waiting for the timing test.
    If the probe `continues` the priming prompt, that prompt ends where the shared part does.
    """
    first = fresh()
    await probe(first)
    opening = await probe(first[:CHANCE_OVERLAP] + fresh()[CHANCE_OVERLAP:])
    sizes = looks(samples)
    result = Comparison(len(first), shared_fraction, samples, alpha / len(sizes), opening)
    if trust_counts and samples > COUNT_TRIALS:
        sizes.insert(0, COUNT_TRIALS)  # too few to be significant, so not a look to correct for
    needed = lead_needed(samples, result.alpha)

    for size in sizes:
        arms = [True, False] * (size - len(result.hits))
        random.shuffle(arms)
        for overlaps in arms:
            prompt = fresh()
            priming = twin(prompt, fresh(), shared_fraction if overlaps else 0)
            for _ in range(primes):
                await prime(shared_part(priming, shared_fraction) if continues else priming)
            (result.hits if overlaps else result.misses).append(await probe(prompt))
            best_lead = lead(*result.seconds) + samples - len(result.hits)
            hopeless = best_lead < needed <= samples  # even if every remaining hit were the fastest yet
            if hopeless and result.counted_hits != 1 and min(map(len, result.seconds)) >= COUNT_TRIALS:
                return result
        if lead(*result.seconds) >= lead_needed(size, result.alpha):
            result.by_timing = ks_test(*result.seconds)[1] < result.alpha
        if result.by_timing or (trust_counts and result.by_counts):
            break
    return result


def twin(prompt: list[Item], other: list[Item], shared_fraction: float) -> list[Item]:
    shared = shared_part(prompt, shared_fraction)
    return shared + other[len(shared) :]


def shared_part(prompt: list[Item], shared_fraction: float = SHARED_FRACTION) -> list[Item]:
    return prompt[: int(len(prompt) * shared_fraction)]


@dataclass(frozen=True)
class Isolation:
    own_repeat_hits: bool
    other_party_hits: bool
    by_counts: bool  # False: it took the timing test


async def check_isolation(
    send_a: Send[Item],
    send_b: Send[Item],
    fresh: Callable[[], list[Item]],
    *,
    samples: int = 40,
    primes: int = 1,
) -> Isolation:
    """The quick form: 12 trials where `cached_tokens` is reported, and the timing test where it isn't."""
    run = partial(compare, probe=send_b, fresh=fresh, trust_counts=True, continues=True, primes=primes)
    control = await run(send_b, samples=samples)
    cross = await run(send_a, samples=COUNT_TRIALS if control.by_counts else samples)
    return Isolation(control.shared, cross.shared, control.by_counts)
