"""The cache-sharing check: sizes an experiment to the target, then finds how far its hits reach."""

from dataclasses import dataclass, replace
from functools import partial

from partywall.audit.canaries import random_words
from partywall.audit.endpoint import Interrupted, Party
from partywall.audit.findings import Experiment, Finding, Level
from partywall.audit.sharing import COUNT_TRIALS, SHARED_FRACTION, Comparison, Reading, compare, twin
from partywall.audit.targets import Target, reading, succeeded

# 95% of the first covers a block of 128 tokens. The last is the length in the published method.
LENGTHS = (144, 320, 640, 1280, 2560, 5000)
SHORT_LENGTHS = (64, 24)
CLEAR_SAVING_SECONDS = 0.1
SLOW_SECONDS = 0.6  # past this, a hit that the counts show is not timed in full
SLOWEST_SECONDS = 1.2  # past this, prompts stop growing even with no hit in sight

EXPERIMENT_SECONDS = 10
FEW_SAMPLES = 24  # enough for arms that hardly overlap
MIN_SAMPLES = 40
MAX_SAMPLES = 250
RELIABLE_HITS = 0.6  # the share of a key's own repeats that must hit before misses count as evidence

SHARED_FIX = (
    "Give each tenant a cache of its own. On vLLM or SGLang, have the gateway set a secret cache_salt "
    "for each tenant on every request. On llama.cpp, run a server for each tenant. Or use partywall. "
    "Two keys of one tenant are meant to share: audit with keys of different tenants."
)
SALTED_FIX = (
    "The salts don't separate the keys on this route. Run a server for each tenant, turn its prompt "
    "cache off, or use partywall."
)
ERRATIC_FIX = "Run it again with --primes at a few for each replica, or audit one replica."
WHOLE_PROMPT_FIX = (
    "Something caches whole replies, often a gateway. Put the tenant in its key, or turn it off."
)


@dataclass(frozen=True)
class Effort:
    samples: int | None  # None: sized to the target
    primes: int
    alpha: float  # for each experiment
    requests: int  # this target's share of the budget
    trust_counts: bool  # another route of this model has already been timed in full


@dataclass(frozen=True)
class Size:
    words: int
    miss_seconds: float
    clear_saving: bool
    counted: bool  # the repeat reported cached tokens that the miss did not


async def check_sharing(target: Target, effort: Effort) -> tuple[Finding, Comparison | None]:
    """The finding, and the positive control if it worked. Key B is the one that probes throughout."""
    a, b = target.endpoint.a, target.endpoint.b
    size = await _choose_size(target)
    samples = effort.samples or _choose_samples(size, effort)
    trust_counts = effort.trust_counts or size.miss_seconds > SLOW_SECONDS
    experiments: list[Experiment] = []

    async def run(name: str, primer: Party, fraction: float, samples: int) -> Comparison:
        async def prime(words: list[str]) -> Reading:
            return [await target.measure(primer, words) for _ in range(effort.primes)][-1]

        comparison = await compare(
            prime,
            partial(target.measure, b),
            partial(random_words, size.words),
            samples=samples,
            alpha=effort.alpha,
            shared_fraction=fraction,
            trust_counts=trust_counts,
        )
        experiments.append(_evidence(name if fraction < 1 else f"{name}-whole-prompt", comparison))
        return comparison

    control = await run("same-user", b, SHARED_FRACTION, samples)
    if not control.shared:
        control = await run("same-user", b, 1, FEW_SAMPLES)
    if not control.shared:
        summary = f"Shows no cache: even a repeat by the same key gained nothing. {_reach(experiments[0])}"
        return Finding("no-cache", summary, level="none", experiments=experiments), None

    if not effort.samples:
        # Leave room to see a weaker effect than the control's.
        samples = min(max(samples, MIN_SAMPLES, 2 * len(control.hits)), MAX_SAMPLES)
    cross = await run("other-key", a, control.shared_fraction, samples)
    reach = _reach(experiments[-1])
    fix = SALTED_FIX if a.salt or b.salt else SHARED_FIX
    erratic = control.by_counts and control.counted_hits < RELIABLE_HITS * len(control.hits)
    if not cross.shared and (erratic or cross.counted_hits):
        summary = (
            "Hits come and go, as behind a load balancer, so their absence between the keys proves nothing."
        )
        return Finding("inconclusive", summary, ERRATIC_FIX, experiments=experiments), control
    if not cross.shared and control.shared_fraction < 1:
        # A cache of whole replies may stand in front of a prefix cache that is isolated.
        cross = await run("other-key", a, 1, FEW_SAMPLES)
    if cross.shared:
        summary = f"Key B can tell what key A sent: {_effect(experiments[-1])}."
        fix = fix if cross.shared_fraction < 1 else WHOLE_PROMPT_FIX
        return Finding("leak", summary, fix, "other-key", experiments), control

    level: Level = "same-user"
    summary = f"No hits between the keys, while a key's own repeat hits. {reach}"
    if "user" not in target.refused_fields:
        colleague = replace(b, user=f"{b.user}-2")
        few = COUNT_TRIALS if control.by_counts else max(FEW_SAMPLES, 2 * len(control.hits))
        if (await run("other-user", colleague, control.shared_fraction, few)).shared:
            level = "other-user"
        summary += f" Users of one key {'share' if level == 'other-user' else 'do not share'} its cache."
    return Finding("pass", summary, level=level, experiments=experiments), control


async def _choose_size(target: Target) -> Size:
    """The shortest prompt whose repeat saves clear time, or else the longest that is served quickly."""
    size = None
    for words in LENGTHS:
        longer = await _try_size(target, words)
        if longer is None:
            break
        size = longer
        if size.clear_saving or size.miss_seconds > (SLOW_SECONDS if size.counted else SLOWEST_SECONDS):
            break
    for words in SHORT_LENGTHS:
        size = size or await _try_size(target, words)
    if size is None:
        raise Interrupted(f"a prompt of {SHORT_LENGTHS[-1]} words was refused")
    return size


async def _try_size(target: Target, words: int) -> Size | None:
    """None if prompts of this length are refused or cut."""
    if target.context_tokens and words > 0.8 * target.context_tokens:
        return None
    misses, repeats = [], []
    for _ in range(2):  # twice, so that one slow reply is not taken for a saving
        prompt = random_words(words)
        # A little longer than the trials' prompts, whose token counts vary, so that none of those is refused.
        miss = await target.send(target.endpoint.b, " ".join(prompt + random_words(words // 16)))
        if not succeeded(miss) or (miss.count("usage", "prompt_tokens") or words) < words:
            return None
        repeat = await target.measure(target.endpoint.b, twin(prompt, random_words(words), SHARED_FRACTION))
        misses.append(miss.seconds)
        repeats.append(repeat.seconds)
    clear = min(misses) - max(repeats) > max(CLEAR_SAVING_SECONDS, min(misses) / 4)
    counted = (repeat.cached_tokens or 0) - (reading(miss).cached_tokens or 0) > words / 4
    return Size(words, min(misses), clear, counted)


def _choose_samples(size: Size, effort: Effort) -> int:
    requests_per_sample = 2 * (effort.primes + 1)
    in_time = int(EXPERIMENT_SECONDS / (requests_per_sample * size.miss_seconds))
    in_budget = effort.requests // (3 * requests_per_sample)
    return max(min(in_time, in_budget, MAX_SAMPLES), MIN_SAMPLES if size.clear_saving else FEW_SAMPLES)


def _evidence(name: str, comparison: Comparison) -> Experiment:
    def most_cached(readings: list[Reading]) -> int | None:
        return max((r.cached_tokens for r in readings if r.cached_tokens is not None), default=None)

    return Experiment(
        name,
        *comparison.seconds,
        alpha=comparison.alpha,
        smallest_d=comparison.smallest_d,
        by_timing=comparison.by_timing,
        by_counts=comparison.by_counts,
        prompt_words=comparison.prompt_length,
        hit_cached_tokens=most_cached(comparison.hits),
        miss_cached_tokens=most_cached(comparison.misses),
    )


def _effect(experiment: Experiment) -> str:
    signs = []
    if experiment.by_counts:
        hit, miss = experiment.hit_cached_tokens, experiment.miss_cached_tokens or 0
        signs.append(f"a right guess reported {hit} cached tokens against {miss}")
    if experiment.by_timing:
        saved = f"{experiment.median_seconds_saved * 1000:,.0f} ms"
        subject = "came" if signs else "a right guess came"
        signs.append(f"{subject} back {saved} sooner (D = {experiment.d:.2f}, p = {experiment.p_value:.0e})")
    return ", and ".join(signs)


def _reach(experiment: Experiment) -> str:
    return f"The timing test could have seen D of {experiment.smallest_d:.2f} or more."
