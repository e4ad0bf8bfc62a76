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


class ProbeMonitor:
    def __init__(self, config: MonitorConfig, key: bytes | None = None) -> None:
        """Pass a `key` only to make a run repeatable."""
        self._config = config
        self._key = key or secrets.token_bytes(32)
        self._watches: dict[str, _Watch] = {}

    def observe(self, job: Job | Relayed, narrowing: Narrowing, now: float) -> Observation:
        """Look at an admitted job. `now` is in seconds, on a clock that doesn't go back."""
        if not self._config.enabled:
            return _NOTHING
        if isinstance(job, Generation):
            inputs: Sequence[Tokens] = [
                prompt.tokens for prompt in job.prompts if prompt.max_tokens <= self._config.tiny_output
            ]
            sampled = SAMPLED_PROMPTS
        elif isinstance(job, Pooling):
            # Like inputs in one batch are what reranking and indexing look like, so a batch counts once.
            inputs, sampled = job.inputs, 1
        elif isinstance(job, RelayedChat):
            is_tiny = job.max_tokens <= self._config.tiny_output
            inputs, sampled = [_as_words(" ".join(texts_of(job)))] if is_tiny else [], 1
        else:
            inputs, sampled = [_as_words(secrets.choice(job.texts))], 1
        if not inputs:
            return _NOTHING
        tenant = job.scope.tenant.name
        if tenant not in self._watches:
            key = hmac.digest(self._key, tenant.encode(), "sha256")
            self._watches[tenant] = _Watch(tenant, key, self._config)
        return self._watches[tenant].observe(inputs, sampled, narrowing, now)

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

    def observe(
        self, inputs: Sequence[Tokens], sampled: int, narrowing: Narrowing, now: float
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
        return Observation(self._alerts(flagged, narrowing, now), self._throttle(flagged, now))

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

    def _throttle(self, run: Run, now: float) -> float | None:
        if self._config.throttle_rpm is None:
            return None
        trail = self._user_trails[run.user] if run.user else self._trail
        if now < trail.throttled_until:
            return trail.throttled_until - now
        trail.throttled_until = now + 60 / self._config.throttle_rpm
        return None


def _as_words(text: str) -> Tokens:
    """Words stand in for the tokens of a provider, whose tokenizer we don't have."""
    words = text[-MAX_RELAYED_CHARACTERS:].split() or [""]
    return Tokens.from_ids([zlib.crc32(word.encode()) for word in words])


def _unpadded(tokens: Tokens) -> tuple[int, ...]:
    """Pads would make any two short texts look like long ones that are nearly the same."""
    return tokens.ids if tokens.mask[-1] else tokens.ids[: tokens.billed]


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in name[:MAX_USER_CHARACTERS])
