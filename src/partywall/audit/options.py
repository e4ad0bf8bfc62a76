"""What an audit is asked to do, and the presets."""

from collections.abc import Sequence
from dataclasses import dataclass

from partywall.audit.significance import REQUIRED_D


@dataclass(frozen=True)
class Options:
    models: Sequence[str] = ()
    samples: int | None = None  # None: sized to each target
    primes: int = 1
    max_requests: int | None = 10_000  # None: as many as the plan can need
    evict_tokens: int | None = None
    routes: Sequence[str] = ()
    required_d: float = REQUIRED_D  # only an experiment that could have seen this effect clears a route
    prompt_words: int | None = None  # None: sized to each target
    over_long_words: int | None = None  # the most that the over-long check may send

    @property
    def metered(self) -> bool:
        """Whether the plan is fixed in advance, so that its cost can be stated."""
        return self.samples is not None and self.prompt_words is not None


PRESETS = {
    # Gu et al. found leaks as faint as D = 0.3, some only after 25 primes, and a key's own hits at D = 0.27.
    "hosted": Options(
        samples=320,
        primes=25,
        max_requests=None,
        required_d=0.3,
        prompt_words=6600,  # 95% of it is past 6,144 tokens, the highest minimum that a provider caches
        over_long_words=140_000,
    )
}
