"""The cache-sharing check: sizes an experiment to the target, then finds how far its hits reach."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from partywall.audit.canaries import random_words
from partywall.audit.endpoint import Interrupted, Party
from partywall.audit.findings import Experiment, Finding, Level
from partywall.audit.options import Options
from partywall.audit.replies import succeeded
from partywall.audit.sharing import COUNT_TRIALS, SHARED_FRACTION, Comparison, Reading, compare, twin
from partywall.audit.significance import samples_needed
from partywall.audit.targets import Target

# 95% of the first covers a block of 128 tokens. The last is the length in the published method.
LENGTHS = (144, 320, 640, 1280, 2560, 5000)
SHORT_LENGTHS = (64, 24)
SIZING_REQUESTS = 4 * (1 + len(LENGTHS) + len(SHORT_LENGTHS))
CLEAR_SAVING_SECONDS = 0.1
SLOW_SECONDS = 0.6  # past this, a hit that the counts show is not timed in full
SLOWEST_SECONDS = 1.2  # past this, prompts stop growing even with no hit in sight

EXPERIMENT_SECONDS = 10
FEW_SAMPLES = 24  # enough for arms that hardly overlap
SIDE_SAMPLES = 60  # the most for an experiment that no clean verdict rests on
MAX_SAMPLES = 250
RELIABLE_HITS = 0.6  # the share of a key's own repeats that must hit before misses count as evidence

SHARED_FIX = (
    "Give each tenant a cache of its own. On vLLM or SGLang, have the gateway set a secret cache_salt "
    "for each tenant on every request. On llama.cpp, run a server for each tenant. At a hosted provider, "
    "open each tenant's text, tools and schemas with a secret of its own. Or use partywall. "
    "Two keys of one tenant are meant to share: audit with keys of different tenants."
)
SALTED_FIX = (
    "The salts don't separate the keys on this route. Run a server for each tenant, turn its prompt "
    "cache off, or use partywall."
)
DEFINITIONS_FIX = (
    "Isolate the whole prompt. Tools and schemas can come before the system text, where a marker in that "
    "text doesn't cover them. Two keys of one tenant are meant to share."
)
ERRATIC_FIX = "Run it again with --primes at a few for each replica, or audit one replica."
WHOLE_PROMPT_FIX = (
    "Something caches whole replies, often a gateway. Put the tenant in its key, or turn it off."
)
EITHER_CAUSE = (
    "Only whole prompts crossed. If a gateway caches whole replies, put the tenant in its key. Otherwise "
    "this is the prefix cache of a model with sliding-window or recurrent layers."
)


@dataclass(frozen=True)
class Effort:
    options: Options
    alpha: float  # for each experiment
    requests: int  # this check's share of the budget
    trust_counts: bool  # a hit that the counts show need not be timed as well


@dataclass(frozen=True)
class Size:
    words: int
    miss_seconds: float
    clear_saving: bool
    counted: bool  # the repeat reported cached tokens that the miss did not


@dataclass
class Trials:
    """Runs the experiments on one target and keeps their evidence. Key B probes throughout."""

    target: Target
    effort: Effort
    words: int
    primes: int
    experiments: list[Experiment] = field(default_factory=list)

    async def run(self, name: str, primer: Party, fraction: float, samples: int) -> Comparison:
        comparison = await compare(
            partial(self.target.measure, primer),
            partial(self.target.measure, self.target.endpoint.b),
            partial(random_words, self.words),
            samples=samples,
            alpha=self.effort.alpha,
            shared_fraction=fraction,
            trust_counts=self.effort.trust_counts,
            primes=self.primes,
        )
        self.experiments.append(
            _evidence(name if fraction < 1 else f"{name}-whole-prompt", comparison, self.primes)
        )
        return comparison

    async def follow_up(self, name: str, primer: Party, fraction: float, seen: Comparison) -> bool | None:
        """Whether hits like those `seen` come from this primer too. None if they are too faint to seek."""
        wanted = max(FEW_SAMPLES, 2 * len(seen.hits))
        if wanted > SIDE_SAMPLES and not seen.by_counts:
            return None
        always_counted = seen.by_counts and seen.counted_hits == len(seen.hits)
        samples = COUNT_TRIALS if always_counted else min(wanted, SIDE_SAMPLES)
        return (await self.run(name, primer, fraction, samples)).shared


def most_requests(samples: int, primes: int) -> int:
    """For one check: two controls, the other key, and one follow-up. Each opens with two requests."""
    arms = (samples, samples, min(samples, SIDE_SAMPLES), SIDE_SAMPLES)
    return SIZING_REQUESTS + sum(2 + 2 * arm * (primes + 1) for arm in arms)


async def check_sharing(target: Target, effort: Effort) -> tuple[Finding, Comparison | None]:
    """The finding, and the positive control if it worked."""
    a, b, options = target.endpoint.a, target.endpoint.b, effort.options
    size = await _choose_size(target, options.prompt_words)
    needed = samples_needed(options.required_d, effort.alpha)
    samples = options.samples or max(_affordable_samples(size, effort), needed)
    if size.miss_seconds > SLOW_SECONDS:
        effort = replace(effort, trust_counts=True)
    trials = Trials(target, effort, size.words, options.primes)
    experiments = trials.experiments

    control = await _run_control(trials, size, samples)
    if not control.shared:
        summary = f"Shows no cache: even a repeat by the same key gained nothing. {_reach(experiments[-1])}"
        return Finding("no-cache", summary, None, "none", experiments, control.smallest_d), None

    if not options.samples and not control.by_counts:
        # Leave room to see a weaker effect than the control's.
        samples = max(samples, min(2 * len(control.hits), MAX_SAMPLES))
    # A whole prompt hits wherever its first 95% would, and in a cache of whole replies as well.
    cross = await trials.run("other-key", a, 1, samples)
    if cross.shared:
        summary = f"Key B can tell what key A sent: {_effect(experiments[-1])}."
        fix = await _choose_fix(trials, control, cross)
        return Finding("leak", summary, fix, "other-key", experiments), control

    reach = _reach(experiments[-1])
    if _is_erratic(control) or cross.counted_hits:
        summary = (
            "Hits come and go, as behind a load balancer, so their absence between the keys proves nothing."
        )
        return Finding("inconclusive", summary, ERRATIC_FIX, experiments=experiments), control
    if cross.smallest_d is None or cross.smallest_d > options.required_d:
        summary = f"No hits between the keys, but {samples} samples an arm are too few to clear them. {reach}"
        fix = f"Give --samples {needed} or more, to see D = {options.required_d}, or leave --samples out."
        return Finding("inconclusive", summary, fix, None, experiments, cross.smallest_d), control

    level: Level = "same-user"
    summary = f"No hits between the keys, while a key's own repeat hits. {reach}"
    if target.names_users:
        colleague = replace(b, user=f"{b.user}-2")
        shared = await trials.follow_up("other-user", colleague, control.shared_fraction, control)
        if shared is not None:
            level = "other-user" if shared else level
            summary += f" Users of one key {'share' if shared else 'do not share'} its cache."
    return Finding("pass", summary, None, level, experiments, cross.smallest_d), control


async def _run_control(trials: Trials, size: Size, samples: int) -> Comparison:
    """Key B repeats 95% of its own prompt, or all of it where that doesn't hit every time."""
    b = trials.target.endpoint.b
    if size.clear_saving or size.counted:
        part = await trials.run("same-user", b, SHARED_FRACTION, min(samples, SIDE_SAMPLES))
        if _is_erratic(part):
            # With a sliding window, 95% hits only when it happens to reach the prompt's last block.
            whole = await trials.run("same-user", b, 1, min(samples, SIDE_SAMPLES))
            return whole if whole.by_counts else part
        if part.shared:
            return part
    is_plan_fixed = trials.effort.options.metered
    if trials.primes == 1 and not is_plan_fixed and await _takes_two_primes(trials.target, size.words):
        trials.primes = 2
    # In full, because a route that shows no cache is not tested across the keys.
    return await trials.run("same-user", b, 1, samples)


async def _takes_two_primes(target: Target, words: int) -> bool:
    prompt = random_words(words)
    _, second, third = [await target.measure(target.endpoint.b, prompt) for _ in range(3)]
    return (third.cached_tokens or 0) - (second.cached_tokens or 0) > words / 4


def _is_erratic(control: Comparison) -> bool:
    return control.by_counts and control.counted_hits < RELIABLE_HITS * len(control.hits)


async def _choose_fix(trials: Trials, control: Comparison, leak: Comparison) -> str:
    """Tells a cache of whole replies from a prefix cache, by whether 95% of a prompt hits too."""
    target = trials.target
    a, b = target.endpoint.a, target.endpoint.b
    prefix_fix = (
        SALTED_FIX if a.salt or b.salt else SHARED_FIX if target.carrier == "text" else DEFINITIONS_FIX
    )
    with suppress(Interrupted):  # the leak stands, whatever its cause
        if await trials.follow_up("other-key", a, SHARED_FRACTION, leak) is False:
            own_parts_hit = control.shared_fraction < 1 and control.counted_hits == len(control.hits)
            return WHOLE_PROMPT_FIX if own_parts_hit else f"{EITHER_CAUSE} {prefix_fix}"
    return prefix_fix


async def _choose_size(target: Target, fixed_words: int | None) -> Size:
    size = await _try_size(target, fixed_words) if fixed_words else await _grow(target)
    shorter = [words for words in LENGTHS[::-1] if words < (fixed_words or 0)]
    for words in (*shorter, *SHORT_LENGTHS):
        size = size or await _try_size(target, words)
    if size is None:
        raise Interrupted(f"a prompt of {SHORT_LENGTHS[-1]} words was refused")
    return size


async def _grow(target: Target) -> Size | None:
    """The shortest prompt whose repeat saves clear time, or else the longest that is served quickly."""
    size = None
    for words in LENGTHS:
        longer = await _try_size(target, words)
        if longer is None:
            break
        size = longer
        if size.clear_saving or size.miss_seconds > (SLOW_SECONDS if size.counted else SLOWEST_SECONDS):
            break
    return size


async def _try_size(target: Target, words: int) -> Size | None:
    """None if prompts of this length are refused or cut."""
    if target.context_tokens and words > 0.8 * target.context_tokens:
        return None
    misses, repeats = [], []
    for _ in range(2):  # twice, so that one slow reply is not taken for a saving
        prompt = random_words(words)
        # A little longer than the trials' prompts, whose token counts vary, so that none of those is refused.
        miss = await target.send(target.endpoint.b, target.lay_out(prompt, random_words(words // 16)))
        if not succeeded(miss) or (miss.prompt_tokens or words) < words:
            return None
        repeat = await target.measure(target.endpoint.b, twin(prompt, random_words(words), SHARED_FRACTION))
        misses.append(miss.seconds)
        repeats.append(repeat.seconds)
    clear = min(misses) - max(repeats) > max(CLEAR_SAVING_SECONDS, min(misses) / 4)
    counted = (repeat.cached_tokens or 0) - (miss.reading.cached_tokens or 0) > words / 4
    return Size(words, min(misses), clear, counted)


def _affordable_samples(size: Size, effort: Effort) -> int:
    requests_per_sample = 2 * (effort.options.primes + 1)
    in_time = int(EXPERIMENT_SECONDS / (requests_per_sample * size.miss_seconds))
    in_budget = effort.requests // (3 * requests_per_sample)
    return min(in_time, in_budget, MAX_SAMPLES)


def _evidence(name: str, comparison: Comparison, primes: int) -> Experiment:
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
        primes=primes,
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
    if experiment.smallest_d is None:
        return "The timing test was too short to see any effect."
    return f"The timing test could have seen D of {experiment.smallest_d:.2f} or more."
