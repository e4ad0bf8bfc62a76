"""Shows, by experiment, that a provider keeps scopes apart in each part of a request.

A control comes first: a scope repeats its own random prompt, at growing lengths, until that shows a cache.
Then other scopes send what that one did. Counts can convict, but only timing clears, since some providers
keep their counts apart and still share the cache.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Literal, TypeVar

from partywall.audit.canaries import random_words
from partywall.audit.sharing import Comparison, Reading, compare
from partywall.audit.significance import ks_test
from partywall.config.provider import ProviderConfig
from partywall.core.errors import InvalidRequest
from partywall.core.scope import Scope, probe_scope
from partywall.provider.probe import Channel, OverBudget, Prober

ALPHA = 1e-6
# In words, each a token or more. The third is past OpenAI's least cached length, and the last past Gemini's.
LENGTHS = (96, 320, 1280, 2560, 5000, 7000)
SHORTEST_WORDS = 8
COUNTED_TRIALS = 10  # across scopes, where timing shows nothing
STRANGERS = 30  # whose counts show what is cached whatever the prompt
TRIES = 3  # with new words each, since a content filter may dislike random ones
CLEAR_SAVING = 0.25  # of a miss's time
CLEAR_SECONDS = 0.005
SLOW_SECONDS = 2.0  # prompts stop growing once their length alone costs this
EMBEDDING_PRIMES = 25  # the known leaks of embeddings showed only after so many

Outcome = Literal["cleared", "counts only", "no cache", "not in the prompt", "refused", "unfinished"]
ResultT = TypeVar("ResultT")

log = logging.getLogger(__name__)


class Leak(Exception):
    """The message follows "The provider" in a sentence."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one channel showed. D, the effect size, is 0 if two arms look alike and 1 if they are apart."""

    channel: Channel
    outcome: Outcome
    words: int = 0
    primes: int = 0
    own_d: float = 0.0
    other_d: float = 0.0
    smallest_d: float = 0.0  # that would have been seen

    @property
    def is_clear(self) -> bool:
        """What a provider refuses or never reads, it can't leak."""
        return self.outcome in ("cleared", "not in the prompt", "refused")

    def __str__(self) -> str:
        method = f"{self.words:,} words, {self.primes} prime{'s' * (self.primes > 1)}"
        reach = f"could have seen D = {self.smallest_d:.2f}"
        findings: dict[Outcome, str] = {
            "cleared": f"cleared by timing: D = {self.own_d:.2f} within a scope and {self.other_d:.2f} "
            f"across ({reach}; {method})",
            "counts only": f"counts show a cache and no hit across scopes, but timing shows none: "
            f"D = {self.own_d:.2f} within a scope ({reach}; {method})",
            "no cache": f"showed no cache: D = {self.own_d:.2f} within a scope ({reach}; {method})",
            "not in the prompt": "left out of the prompt, so there is nothing to cache",
            "refused": "refused by the provider, and so by the gateway",
            "unfinished": "not finished within verify_tokens",
        }
        return f"{self.channel}: {findings[self.outcome]}"


@dataclass(frozen=True, slots=True)
class _Glance:
    """A first look at one length, by a few repeats."""

    words: int
    miss_seconds: float
    prompt_tokens: int
    is_counted: bool
    is_faster: bool


class Verifier:
    def __init__(self, config: ProviderConfig, prober: Prober, window: int) -> None:
        self.primes = config.verify_primes or (EMBEDDING_PRIMES if config.task == "embed" else 1)
        self._config = config
        self._prober = prober
        self._lengths = [words for words in LENGTHS if words <= 0.7 * window] or [window // 2]

    async def verify(self) -> list[Evidence]:
        """Raises Leak, or the provider's failure."""
        await self._prober.greet()
        found: list[Evidence] = []
        for channel in self._prober.channels:
            try:
                found.append(await self._verify(channel))
            except OverBudget:
                found.append(Evidence(channel=channel, outcome="unfinished"))
            log.info("%s %s", self._config.url, found[-1])
        return found

    async def _verify(self, channel: Channel) -> Evidence:
        own, is_optional = probe_scope(), channel in ("tools", "schema")
        try:
            empty = await _insist(lambda: self._prober.send(channel, own, random_words(SHORTEST_WORDS)))
        except InvalidRequest:
            if not is_optional:
                raise
            return Evidence(channel=channel, outcome="refused")
        control, glance = await self._control(channel, own)
        other_d = 0.0
        if control.shared:
            outcome: Outcome = "cleared" if control.by_timing else "counts only"
            samples = self._config.verify_samples if control.by_timing else COUNTED_TRIALS
            other_d = await self._across_scopes(channel, own, glance.words, samples)
        else:
            is_read = glance.prompt_tokens - empty.usage.prompt_tokens > glance.words / 4
            outcome = "no cache" if is_read or not is_optional else "not in the prompt"
        return Evidence(
            channel=channel,
            outcome=outcome,
            words=glance.words,
            primes=self.primes,
            own_d=_d(control),
            other_d=other_d,
            smallest_d=control.smallest_d or 1.0,
        )

    async def _across_scopes(self, channel: Channel, own: Scope, words: int, samples: int) -> float:
        """The effect size, unless it is a leak."""
        cross = await self._compare(channel, own, None, words, samples)
        finding = f"served one scope's {channel} from another's cache, as shown by its"
        if cross.by_timing:
            raise Leak(f"{finding} timing, with D = {_d(cross):.2f}")
        if cross.counted_hits:
            # They may be hits on a preamble of the provider's own, which is cached only at times.
            strangers = [
                await _insist(lambda: self._prober.send(channel, None, random_words(words)))
                for _ in range(STRANGERS)
            ]
            preamble = max(each.usage.cached_tokens for each in strangers)
            if max(hit.cached_tokens or 0 for hit in cross.hits) >= preamble + words / 4:
                raise Leak(f"{finding} counts")
        return _d(cross)

    async def _control(self, channel: Channel, own: Scope) -> tuple[Comparison, _Glance]:
        """At the shortest length that shows a cache, or else at the longest that can be afforded."""
        # Under a field only timing will do, so prompts grow until a hit saves time.
        counts_suffice = self._config.field is None
        samples = self._config.verify_samples
        glances: list[_Glance] = []
        controls: dict[int, Comparison] = {}
        for words in self._lengths:
            try:
                glances.append(glance := await _insist(partial(self._glance, channel, own, words)))
            except InvalidRequest:  # as too long
                if not glances:
                    raise
                break
            if glance.is_faster or (glance.is_counted and counts_suffice):
                control = controls[words] = await self._compare(channel, own, own, words, samples)
                if control.by_timing or (control.by_counts and counts_suffice):
                    return control, glance
            if glance.miss_seconds - glances[0].miss_seconds > SLOW_SECONDS:
                break
        glance = self._longest_affordable(glances)
        control = controls.get(glance.words) or await self._compare(channel, own, own, glance.words, samples)
        return control, glance

    def _longest_affordable(self, glances: list[_Glance]) -> _Glance:
        requests = 2 * self._config.verify_samples * (self.primes + 1)
        share = self._config.verify_tokens / len(self._prober.channels)
        affordable = [glance for glance in glances if requests * glance.prompt_tokens <= share]
        # But never one below the provider's least cached length, if a longer one was counted.
        counted = [glance for glance in glances if glance.is_counted]
        return max([glances[0], *affordable, *counted[:1]], key=lambda glance: glance.words)

    async def _glance(self, channel: Channel, own: Scope, words: int) -> _Glance:
        misses, repeats = [], []
        for _ in range(3):  # so that one slow reply is not taken for a saving
            prompt = random_words(words)
            misses.append(await self._prober.send(channel, own, prompt))
            await self._send_many(channel, own, prompt, self.primes - 1)
            repeats.append(await self._prober.send(channel, own, prompt))
        miss_seconds = min(miss.seconds for miss in misses)
        saving = miss_seconds - median(repeat.seconds for repeat in repeats)
        cached_anyway = max(each.usage.cached_tokens for each in misses)
        gain = max(each.usage.cached_tokens for each in repeats) - cached_anyway
        return _Glance(
            words=words,
            miss_seconds=miss_seconds,
            prompt_tokens=misses[0].usage.prompt_tokens,
            is_counted=gain > words / 4,
            is_faster=saving > max(CLEAR_SECONDS, CLEAR_SAVING * miss_seconds),
        )

    async def _compare(
        self, channel: Channel, primer: Scope, prober: Scope | None, words: int, samples: int
    ) -> Comparison:
        """With no `prober`, each probe is a stranger's."""

        async def send(scope: Scope | None, prompt: list[str]) -> Reading:
            probed = await self._prober.send(channel, scope, prompt)
            return Reading(probed.seconds, probed.usage.cached_tokens)

        async def prime(prompt: list[str]) -> Reading:
            first = await send(primer, prompt)
            await self._send_many(channel, primer, prompt, self.primes - 1)
            return first

        run = partial(
            compare,
            prime,
            partial(send, prober),
            partial(random_words, words),
            samples=samples,
            alpha=ALPHA,
            shared_fraction=1,  # a provider may cache only at the ends of messages
        )
        return await _insist(run)

    async def _send_many(self, channel: Channel, scope: Scope, prompt: list[str], count: int) -> None:
        sends = [self._prober.send(channel, scope, prompt) for _ in range(count)]
        for outcome in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome


async def _insist(attempt: Callable[[], Awaitable[ResultT]]) -> ResultT:
    for _ in range(TRIES - 1):
        with suppress(InvalidRequest):
            return await attempt()
    return await attempt()


def _d(comparison: Comparison) -> float:
    return ks_test(*comparison.seconds)[0]
