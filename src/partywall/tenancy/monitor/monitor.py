"""The monitor. Each tenant has its own key, memory and limits, so none can affect what happens to another."""

import hmac
import random
import secrets
import zlib
from collections.abc import Sequence

from partywall.config.monitor import MonitorConfig
from partywall.core.jobs import Generation, Job, Pooling
from partywall.core.relay import Relayed, RelayedChat, texts_of
from partywall.core.scope import Narrowing
from partywall.core.tokens import Tokens
from partywall.tenancy.monitor.alerts import Alert, Observation, Pattern
from partywall.tenancy.monitor.runs import Run, Trail
from partywall.tenancy.monitor.sketch import Sketch, Sketcher, end_user

TENANT_PROMPTS = 128
USERS = 256
USER_PROMPTS = 4
SAMPLED_PROMPTS = 8
QUIET_SECONDS = 600.0  # between two alerts for one sender and pattern
MAX_NAMED_ALERTS = 16  # in that time; past it, alerts name only the tenant
MAX_USER_CHARACTERS = 64
MAX_RELAYED_CHARACTERS = 65_536  # the last of a provider's prompt, which are split into words

_NOTHING = Observation()
_DEFERRED = Observation(is_deferred=True)


class ProbeMonitor:
    def __init__(self, config: MonitorConfig, key: bytes | None = None) -> None:
        """Pass a `key` only to make a run repeatable."""
        self.config = config
        self._key = key or secrets.token_bytes(32)
        self._watches: dict[str, _Watch] = {}

    def observe(
        self, job: Job | Relayed, narrowing: Narrowing, now: float, *, was_short: bool = False
    ) -> Observation:
        """Look at an admitted job, or at one that was deferred and `was_short`.

        `now` is in seconds, on a clock that doesn't go back.
        """
        if not self.config.enabled:
            return _NOTHING
        tenant = job.scope.tenant.name
        watch = self._watches.get(tenant)
        is_tiny = was_short or _least_output(job) <= self.config.tiny_output
        if not (is_tiny or (watch and watch.suspects(narrowing, now))):
            return _DEFERRED
        if watch is None:
            key = hmac.digest(self._key, tenant.encode(), "sha256")
            watch = self._watches[tenant] = _Watch(tenant, key, self.config)
        # Like inputs in one batch are what reranking and indexing look like, so such a batch counts once.
        sampled = SAMPLED_PROMPTS if isinstance(job, Generation) else 1
        return watch.observe(_inputs(job), sampled, narrowing, now, is_over=was_short)

    def configure(self, config: MonitorConfig) -> None:
        """Runs that were scored by other settings are forgotten."""
        if config != self.config:
            self.config, self._watches = config, {}

    def forget(self, tenant: str) -> None:
        self._watches.pop(tenant, None)


class _Watch:
    """All that is known of one tenant."""

    def __init__(self, tenant: str, key: bytes, config: MonitorConfig) -> None:
        self._tenant = tenant
        self._config = config
        self._sketcher = Sketcher(key)
        self._random = random.Random(key)
        self._trail = Trail(TENANT_PROMPTS, 2 * config.threshold)
        self._user_trails: dict[bytes, Trail] = {}
        self._senders: dict[bytes, tuple[bytes | None, int]] = {}  # by prompt: its last user, a bit a salt
        self._alerted: dict[tuple[bytes | None, Pattern], float] = {}

    def suspects(self, narrowing: Narrowing, now: float) -> bool:
        """Whether to look at this sender's long jobs as they arrive, since only then can one be refused."""
        if self._config.throttle_rpm is None:
            return False
        user = self._sketcher.user(narrowing)
        trail = self._user_trails.get(user, self._trail) if user else self._trail
        return now < max(trail.suspected_until, self._trail.suspected_until)

    def observe(
        self, inputs: Sequence[Tokens], sampled: int, narrowing: Narrowing, now: float, *, is_over: bool
    ) -> Observation:
        if len(inputs) > sampled:
            inputs = [inputs[index] for index in sorted(self._random.sample(range(len(inputs)), sampled))]
        flagged = None
        for sketch in self._sketcher.sketch([_unpadded(tokens) for tokens in inputs], narrowing):
            new_prompt, new_salt = self._novelty(sketch)
            for trail in self._trails(sketch.user):
                run = trail.follow(sketch, now, new_prompt=new_prompt, new_salt=new_salt)
                if run.score >= self._config.threshold:
                    flagged = run
        if flagged is None:
            return _NOTHING
        trail = self._user_trails[flagged.user] if flagged.user else self._trail
        if is_over:
            trail.suspected_until = now + QUIET_SECONDS
        return Observation(self._alerts(flagged, narrowing, now), self._throttle(trail, now))

    def _novelty(self, sketch: Sketch) -> tuple[bool, bool]:
        """Whether the prompt is new, and whether its last sender has sent it again with a new salt."""
        known = self._senders.pop(sketch.digest, None)
        user, salts = known or (None, 0)
        if salts.bit_count() >= 128:  # half full: soon no salt would seem new
            salts = 0
        self._senders[sketch.digest] = (sketch.user, salts | 1 << sketch.salt)
        if len(self._senders) > TENANT_PROMPTS:
            del self._senders[next(iter(self._senders))]
        return known is None, known is not None and user == sketch.user and not salts >> sketch.salt & 1

    def _trails(self, user: bytes | None) -> tuple[Trail, ...]:
        """A named user has a trail too, so that a busy tenant's other traffic can't hide a run."""
        if user is None:
            return (self._trail,)
        trail = self._user_trails.pop(user, None) or Trail(USER_PROMPTS, 2 * self._config.threshold)
        self._user_trails[user] = trail
        if len(self._user_trails) > USERS:
            del self._user_trails[next(iter(self._user_trails))]
        return self._trail, trail

    def _alerts(self, run: Run, narrowing: Narrowing, now: float) -> tuple[Alert, ...]:
        self._alerted = {key: at for key, at in self._alerted.items() if now - at < QUIET_SECONDS}
        user, pattern = run.user, run.pattern
        if (user, pattern) not in self._alerted and len(self._alerted) >= MAX_NAMED_ALERTS:
            user = None
        if (user, pattern) in self._alerted:
            return ()
        self._alerted[user, pattern] = now
        name = end_user(narrowing) if user else None
        return (Alert(self._tenant, name and _printable(name), pattern, run.evidence),)

    def _throttle(self, trail: Trail, now: float) -> float | None:
        if self._config.throttle_rpm is None:
            return None
        if now < trail.throttled_until:
            return trail.throttled_until - now
        trail.throttled_until = now + 60 / self._config.throttle_rpm
        return None


def _least_output(job: Job | Relayed) -> int:
    if isinstance(job, Generation):
        return min(prompt.max_tokens for prompt in job.prompts)
    return job.max_tokens if isinstance(job, RelayedChat) else 0


def _inputs(job: Job | Relayed) -> Sequence[Tokens]:
    if isinstance(job, Generation):
        return [prompt.tokens for prompt in job.prompts]
    if isinstance(job, Pooling):
        return job.inputs
    return [_as_words(" ".join(texts_of(job)) if isinstance(job, RelayedChat) else secrets.choice(job.texts))]


def _as_words(text: str) -> Tokens:
    """Words stand in for the tokens of a provider, whose tokenizer we don't have."""
    words = text[-MAX_RELAYED_CHARACTERS:].split() or [""]
    return Tokens.from_ids([zlib.crc32(word.encode()) for word in words])


def _unpadded(tokens: Tokens) -> tuple[int, ...]:
    """Pads would make any two short texts look like long ones that are nearly the same."""
    return tokens.ids if tokens.mask[-1] else tokens.ids[: tokens.billed]


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in name[:MAX_USER_CHARACTERS])
