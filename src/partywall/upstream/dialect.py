"""What the gateway needs of an engine. Prompts travel as token ids, so no engine parses users' text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Generation, Logprob, Pooling, TokenPrompt
from partywall.core.tokens import Tokens
from partywall.link import ENVELOPE_BYTES, TOKEN_BYTES, VECTOR_BYTES, Link
from partywall.upstream.refusal import EngineError

ID_BYTES = 16
LOGPROB_BYTES = 128


@dataclass(frozen=True, slots=True)
class Facts:
    """What a replica says of itself. Any change means that it is no longer the one that was verified."""

    model: str
    window: int  # the longest sequence that it serves in full, within its real KV capacity
    boot: str | None  # differs with each start of the process
    caches: bool | None = None  # whether its prefix cache is on, if it says
    block_size: int = 1
    slots: int = 0  # above 0, it has no salts, and each sequence must be given a slot
    seeding: Literal["never", "when asked", "always"] = "when asked"


@dataclass(frozen=True, slots=True)
class Placement:
    """Where in a replica's cache a request may read and write."""

    salt: str = field(repr=False)
    slot: int | None = None
    reuse_slot: bool = False


@dataclass(frozen=True, slots=True)
class ChoiceRequest:
    """One choice of a job."""

    job: Generation
    prompt: TokenPrompt
    seed: int | None
    end_ids: frozenset[int]

    @property
    def max_event_bytes(self) -> int:
        """One event may hold the prompt's ids and the whole reply, with the logprobs that were asked for."""
        prompt = len(self.prompt.tokens)
        spelled = self.prompt.max_tokens + (prompt if self.job.prompt_logprobs else 0)
        logprobs = 0 if self.job.logprobs is None else self.job.logprobs + 2
        return ENVELOPE_BYTES + prompt * ID_BYTES + spelled * (TOKEN_BYTES + logprobs * LOGPROB_BYTES)


@dataclass(slots=True)
class Step:
    """One event of an engine's stream. A count is None where the event doesn't give it."""

    ids: Sequence[int] = field(default=(), repr=False)
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None  # so far
    text: str | None = field(default=None, repr=False)  # stands for `ids` where some were withheld
    finish: str | None = None  # anything but "stop" and "length" is a failure


@dataclass(frozen=True, slots=True)
class Pooled:
    vectors: Sequence[Sequence[float]] = field(repr=False)
    prompt_tokens: int


class Dialect(Protocol):
    @property
    def flags(self) -> str:
        """How to start the engine so that it passes verification."""

    @property
    def keeps_alive(self) -> bool:
        """Whether a connection can be used again."""

    @property
    def salts_pooling(self) -> bool: ...

    @property
    def pooling_tasks(self) -> frozenset[str]: ...

    async def describe(self, link: Link) -> Facts:
        """The health check: raises unless the replica is ready."""

    async def tokenize(self, link: Link, facts: Facts, text: str) -> list[int]: ...

    def refusals(self, job: Generation) -> Iterator[InvalidRequest]:
        """One for each field that the engine would ignore or change."""

    def encode(
        self, request: ChoiceRequest, facts: Facts, placement: Placement
    ) -> tuple[str, Mapping[str, Any]]:
        """The path and the body that start a stream."""

    def read(self, event: bytes, request: ChoiceRequest, placement: Placement, seen: int) -> Step:
        """`seen` is how many tokens the earlier events accounted for."""

    def blame(self, error: EngineError, job: Generation) -> str | None:
        """The caller's field that the engine refused with a 400, if one can be named."""

    async def pool(
        self, link: Link, facts: Facts, salt: str, job: Pooling, inputs: Sequence[Tokens]
    ) -> Pooled: ...


def unsupported(param: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"This model's engine can't honour {param}: {why}.", param=param)


def unpadded(tokens: Tokens) -> Sequence[int]:
    """No engine takes a mask, and vLLM would attend to the pads."""
    return tokens.ids if all(tokens.mask) else tokens.select(tokens.mask).ids


def max_pooled_bytes(inputs: Sequence[Tokens]) -> int:
    return ENVELOPE_BYTES + len(inputs) * VECTOR_BYTES
