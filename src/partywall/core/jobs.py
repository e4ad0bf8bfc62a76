"""What a backend is asked to do, and what it answers. No job carries an id that a client chose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from partywall.core.scope import Scope
from partywall.core.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = field(default=(), repr=False)
    stop_token_ids: frozenset[int] = field(default=frozenset(), repr=False)
    # The request's own fields. A provider's default for one that is left out may not be ours.
    stated: frozenset[str] = field(default=frozenset(), compare=False)

    def end_ids(self, eos_ids: frozenset[int]) -> frozenset[int]:
        """The tokens that end a reply, and are no part of its text."""
        return self.stop_token_ids if self.ignore_eos else self.stop_token_ids | eos_ids


@dataclass(frozen=True, slots=True)
class TokenPrompt:
    tokens: Tokens
    max_tokens: int


@dataclass(frozen=True, slots=True)
class Constraint:
    """The output is one JSON value that `schema` allows. A backend enforces that, or refuses the job.

    With a `trigger` the output is free text, and such a value must follow each `trigger` in it.
    With another `kind`, the output is text: `schema` is then its pattern, or a list of all that it may be.
    """

    schema: str = field(repr=False)  # as JSON; every $ref points into it
    param: str  # the request's field to name in a refusal
    trigger: str | None = None
    bare: bool = False  # output that opens with "{" counts as triggered
    kind: Literal["json", "regex", "choice"] = "json"


@dataclass(frozen=True, slots=True)
class Generation:
    """`n` choices for each prompt. Choice `i` continues prompt `i // n`."""

    scope: Scope
    prompts: tuple[TokenPrompt, ...]
    sampling: Sampling = Sampling()
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give beside each token; None for no logprobs
    prompt_logprobs: bool = False
    chat: bool = False  # the output is a new message, not more of the prompt's text
    constraint: Constraint | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


PoolingOutput = Literal["embed", "token_embed", "classify", "maxsim"]


@dataclass(frozen=True, slots=True)
class Pooling:
    """One result for each input: a vector, a vector for each token, a classifier's logits, or a score.

    `maxsim` is late interaction: a document is scored against the query before it, whose own result is empty.
    """

    scope: Scope
    inputs: tuple[Tokens, ...]
    task: PoolingOutput
    queries: frozenset[int] = frozenset()  # which inputs a late-interaction model reads as queries


Job = Generation | Pooling


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cache_write_tokens: int = 0  # of the prompt's, those that a provider charged for caching

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probability of a token, before temperature and penalties."""

    token_id: int = field(repr=False)
    value: float
    top: tuple[tuple[int, float], ...] = field(default=(), repr=False)  # (id, value), likeliest first
    rank: int | None = None  # the likeliest token's is 1. Only of a prompt's tokens, where it is known


@dataclass(frozen=True, slots=True)
class ControlToken:
    """One that the model wrote, as against text that only spells it."""

    offset: int  # in all of its choice's text
    spelling: str
    is_shown: bool  # whether the text holds that spelling


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice. `usage` is that choice's so far, so a request cut short can still be metered."""

    choice: int
    usage: Usage
    text: str = field(default="", repr=False)
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()  # from the second prompt token on; whole, in the first delta
    controls: tuple[ControlToken, ...] = field(default=(), repr=False)  # those within `text`, or at its ends


@dataclass(frozen=True, slots=True)
class Ending:
    """The last event of a choice that succeeded. One that fails raises instead."""

    choice: int
    usage: Usage
    reason: Literal["stop", "length"]
    stop_string: str | None = field(default=None, repr=False)  # the one that ended it


Event = Delta | Ending


def total_usage(job: Generation, by_choice: Mapping[int, Usage]) -> Usage:
    """Each prompt counts once, as the first of its choices saw it; every output token counts."""
    first = {choice // job.n: by_choice[choice] for choice in sorted(by_choice, reverse=True)}
    return Usage(
        sum(usage.prompt_tokens for usage in first.values()),
        sum(usage.cached_tokens for usage in first.values()),
        sum(usage.output_tokens for usage in by_choice.values()),
    )
