"""How much room a model's shared prefixes take, and the one refusal of those that don't fit."""

import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from hashlib import sha256

from pydantic import ValidationError

from partywall.config.models import ModelConfig, PrefixConfig, check_for_provider
from partywall.core.admission import Capacity
from partywall.core.conversation import Conversation
from partywall.core.errors import InvalidRequest, SetupError
from partywall.core.prefixes import COUNTED_PAGE_TOKENS, PUBLIC_ROOT, SharedPrefix, page_keys
from partywall.core.relay import MessagePrefix, as_json, estimate
from partywall.serving.catalog import HostedChat, ServedGenerator
from partywall.tenancy.prefixes import StoredPrefix
from partywall.text.prefixes import DeclaredPrefix, clock_reading, message_prefix

Prefix = SharedPrefix | MessagePrefix
Footprint = Mapping[str, int]
"""Tokens, by a short hash of each page. Prefixes that nest have pages in common, which count once."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Measured:
    """One declared prefix, as its model's backend takes it."""

    name: str
    revision: int  # 0 for one of the config file's
    config: PrefixConfig | None = field(default=None, repr=False)
    prefix: Prefix = SharedPrefix(())
    tokens: int = 0
    footprint: Footprint = field(default_factory=dict, repr=False)
    problem: str | None = None  # why it can't be shared. It never quotes the text

    def has_readers(self, erased: Set[str]) -> bool:
        return self.prefix.audience is None or not self.prefix.audience <= erased


class Room:
    """Sizes are in tokens."""

    def __init__(self, config: ModelConfig, size: int, taken: Footprint) -> None:
        self._config = config
        self._taken: dict[str, int] = {}
        self.size = size
        self.used = 0
        self.take(taken)

    def take(self, footprint: Footprint) -> None:
        self.used += self._needed(footprint)
        self._taken.update(footprint)

    def refusal(self, footprint: Footprint) -> str | None:
        """None if it fits."""
        needed = self._needed(footprint)
        if not needed or self.used + needed <= self.size:
            return None
        config = self._config
        counted = (
            "by estimate, since a provider has no tokenizer here" if config.provider else "in whole pages"
        )
        origin = "pinned_tokens"
        if config.pinned_tokens is None:
            origin += " is not set, so it is what the config file declares"
        return (
            f"it needs {needed} tokens ({counted}), and {config.name} has {max(0, self.size - self.used)} "
            f"free of its room of {self.size} ({origin}). Shorten it, remove another, "
            f"or set pinned_tokens to at least {self.used + needed} in the config file and restart"
        )

    def _needed(self, footprint: Footprint) -> int:
        return sum(tokens for page, tokens in footprint.items() if page not in self._taken)


class Ruler:
    """Measures one model's prefixes. Calls block, and any thread may make them.

    Each prefix is encoded once, and again only when the date in the model's template changes.
    """

    def __init__(self, model: ServedGenerator | HostedChat) -> None:
        self.model = model
        self._lock = threading.Lock()
        self._clock: object = None
        self._of_file: list[Measured] | None = None
        self._of_store: dict[tuple[str, int], Measured] = {}

    def of_file(self) -> list[Measured]:
        model = self.model
        with self._lock:
            self._follow_clock()
            if self._of_file is None:
                prefixes: Sequence[Prefix] = (
                    model.prefixes
                    if isinstance(model, HostedChat)
                    else [each.encode() for each in model.prefixes]
                )
                self._of_file = [
                    _measured(file_prefix_name(index), 0, model.config.shared_prefixes[index], prefix)
                    for index, prefix in enumerate(prefixes)
                ]
            return self._of_file

    def of_store(self, stored: Iterable[StoredPrefix]) -> list[Measured]:
        """Those of them that are this model's."""
        ours = {(each.name, each.revision): each for each in stored if each.model == self.model.name}
        with self._lock:
            self._follow_clock()
            self._of_store = {
                key: self._of_store.get(key) or self.measure(each) for key, each in ours.items()
            }
            return list(self._of_store.values())

    def measure(self, stored: StoredPrefix) -> Measured:
        try:
            audience = "all" if stored.audience is None else stored.audience
            config = PrefixConfig.model_validate({**stored.content, "audience": audience})
            prefix = self._encode(config)
            misfit = _misfit(prefix, self.model.backend.capacity)
            return _measured(stored.name, stored.revision, config, prefix, misfit and f"it {misfit}")
        except ValidationError:
            problem = "a later release of partywall declared it in a form that this one doesn't know"
        except (SetupError, InvalidRequest, ValueError) as error:
            problem = str(error)
        return Measured(name=stored.name, revision=stored.revision, problem=problem)

    def _encode(self, config: PrefixConfig) -> Prefix:
        if isinstance(self.model, HostedChat):
            check_for_provider(config)
            return message_prefix(config)
        return DeclaredPrefix(config, self.model.tokenizer, self.model.template).encode()

    def _follow_clock(self) -> None:
        if isinstance(self.model, ServedGenerator) and self.model.template:
            reading = clock_reading(self.model.template)
            if reading != self._clock:
                self._clock, self._of_file, self._of_store = reading, None, {}


def file_prefix_name(index: int) -> str:
    return f"shared_prefixes[{index}]"  # no stored prefix has a bracket in its name


def together(footprints: Iterable[Footprint]) -> dict[str, int]:
    return {page: tokens for footprint in footprints for page, tokens in footprint.items()}


def room_size(config: ModelConfig, of_file: Iterable[Measured]) -> int:
    """As it is fixed at start-up."""
    if config.pinned_tokens is None:
        return sum(together(each.footprint for each in of_file).values())
    return config.pinned_tokens


def check_file(config: ModelConfig, prefixes: Sequence[Prefix], capacity: Capacity) -> None:
    """What is wrong with the config file's prefixes stops start-up."""
    for index, prefix in enumerate(prefixes):
        if misfit := _misfit(prefix, capacity):
            raise SetupError(f"{config.name}: shared_prefixes[{index}] {misfit}")
    if config.pinned_tokens is not None:
        room = Room(config, config.pinned_tokens, {})
        if refusal := room.refusal(together(map(_footprint, prefixes))):
            raise SetupError(f"{config.name}: the list of shared_prefixes doesn't fit: {refusal}")


def _measured(
    name: str, revision: int, config: PrefixConfig, prefix: Prefix, problem: str | None = None
) -> Measured:
    return Measured(
        name=name,
        revision=revision,
        config=config,
        prefix=prefix,
        tokens=_tokens(prefix),
        footprint={} if problem else _footprint(prefix),  # an id may be too large to hash
        problem=problem,
    )


def _misfit(prefix: Prefix, capacity: Capacity) -> str | None:
    # An estimate may be too high, so only a provider's prefix that is sure to fill the window is refused.
    least = len(prefix.ids) if isinstance(prefix, SharedPrefix) else estimate(_conversation(prefix)).least
    if least >= capacity.max_model_len:
        return (
            f"has {'' if isinstance(prefix, SharedPrefix) else 'at least '}{least} tokens, which fill the "
            f"window of {capacity.max_model_len}: shorten it or raise max_model_len"
        )
    if isinstance(prefix, SharedPrefix) and max(prefix.ids, default=0) >= capacity.vocab_size:
        return f"has a token id outside the model's 0 to {capacity.vocab_size - 1}"
    return None


def _tokens(prefix: Prefix) -> int:
    return len(prefix.ids) if isinstance(prefix, SharedPrefix) else estimate(_conversation(prefix)).likely


def _footprint(prefix: Prefix) -> Footprint:
    if isinstance(prefix, MessagePrefix):  # which is shared only whole
        return {sha256(as_json([prefix.messages, prefix.tools])).hexdigest()[:16]: _tokens(prefix)}
    return {
        key[:8].hex(): COUNTED_PAGE_TOKENS for key in page_keys(PUBLIC_ROOT, prefix.ids, COUNTED_PAGE_TOKENS)
    }


def _conversation(prefix: MessagePrefix) -> Conversation:
    return Conversation(messages=prefix.messages, tools=prefix.tools)
