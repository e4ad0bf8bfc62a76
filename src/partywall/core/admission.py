"""Checks that a job fits its backend. A refusal raises, before anything is allocated."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import InitVar, dataclass
from typing import Generic, TypeVar

from partywall.core.errors import ContextLengthExceeded, InvalidRequest, Unavailable
from partywall.core.jobs import Generation, Job, Pooling
from partywall.core.relay import Relayed, RelayedChat, estimate_texts
from partywall.core.tokens import Tokens
from partywall.core.truncation import check_length

MAX_CHOICES = 128
MAX_INPUTS = 2048  # or pairs
MAX_TOKEN_VECTORS = 32768
DEFAULT_MAX_QUEUE = 4096  # of a model that another server runs

JobT = TypeVar("JobT", bound=Job | Relayed)

_ADMITTED = object()


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a backend can serve in full."""

    max_model_len: int
    vocab_size: int = 0  # a provider takes no token ids


@dataclass(frozen=True)
class Admitted(Generic[JobT]):
    """A job that fits its backend. Only `admit` makes one, and a backend takes nothing else."""

    job: JobT
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _ADMITTED:
            raise TypeError("an Admitted job comes only from admit()")


def admit(job: JobT, capacity: Capacity) -> Admitted[JobT]:
    if isinstance(job, Generation):
        _check_generation(job, capacity)
    elif isinstance(job, Pooling):
        _check_pooling(job, capacity)
    else:
        _check_relayed(job, capacity)
    return Admitted(job, _ADMITTED)


def check_ids(ids: Iterable[int], vocab_size: int, item: str) -> None:
    if min(ids, default=0) < 0 or max(ids, default=0) >= vocab_size:
        raise InvalidRequest(f"{item} has a token id outside this model's 0 to {vocab_size - 1}.", param=item)


def _check_generation(job: Generation, capacity: Capacity) -> None:
    if not 0 < job.choices <= MAX_CHOICES:
        raise InvalidRequest(f"The number of prompts times n must be from 1 to {MAX_CHOICES}.", param="n")
    _check_inputs("prompt", [(prompt.tokens, prompt.max_tokens) for prompt in job.prompts], capacity)
    if job.prompt_logprobs and job.n > 1:  # each choice would compute the prompt, which is billed once
        raise InvalidRequest("Logprobs of the prompt need n to be 1.", param="n")
    check_ids(job.sampling.logit_bias, capacity.vocab_size, "logit_bias")
    check_ids(job.sampling.stop_token_ids, capacity.vocab_size, "stop_token_ids")
    if any(job.sampling.min_tokens > prompt.max_tokens for prompt in job.prompts):
        raise InvalidRequest("min_tokens is more than max_tokens.", param="min_tokens")


def _check_pooling(job: Pooling, capacity: Capacity) -> None:
    if not 0 < len(job.inputs) <= 2 * MAX_INPUTS:
        raise InvalidRequest(f"A request must have from 1 to {MAX_INPUTS} inputs or pairs.", param="input")
    _check_inputs("input", [(tokens, 0) for tokens in job.inputs], capacity)
    if job.task == "token_embed" and sum(tokens.billed for tokens in job.inputs) > MAX_TOKEN_VECTORS:
        raise InvalidRequest(
            f"A request may ask for the vectors of at most {MAX_TOKEN_VECTORS} tokens.", param="input"
        )


def _check_relayed(job: Relayed, capacity: Capacity) -> None:
    """Refuses only what can't fit, however it is tokenized. The provider refuses the rest."""
    limit = capacity.max_model_len
    if isinstance(job, RelayedChat):
        item, least, output = "messages", job.size.least, job.max_tokens
    else:
        item, least, output = "input", max(estimate_texts([text]).least for text in job.texts), 0
    if least + output > limit:
        asked = f", and {output} more were requested for the completion" if output else ""
        raise ContextLengthExceeded(
            f"This model's maximum context length is {limit} tokens. However, the input has at least "
            f"{least}{asked}.",
            limit=limit,
            param=item,
        )


def _check_inputs(name: str, inputs: list[tuple[Tokens, int]], capacity: Capacity) -> None:
    for index, (tokens, output) in enumerate(inputs):
        item = f"{name}[{index}]" if len(inputs) > 1 else name
        if not tokens.billed:
            raise InvalidRequest(f"{item} is empty.", param=item)
        check_length(len(tokens), capacity.max_model_len, output=output, item=item)
        check_ids(tokens.ids, capacity.vocab_size, item)


class Backlog:
    """Bounds the work that a backend holds: queued, running, or waiting to be read.

    One tenant can fill only half of it. Once it is full, only tenants below an equal share get more in,
    and at twice its limit only those that have nothing here.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_tenant: Counter[str] = Counter()
        self.held = 0

    @contextmanager
    def hold(self, tenant: str, count: int) -> Iterator[None]:
        # A tenant with nothing here may always bring one request, whatever its size and whatever others hold.
        if tenant in self._by_tenant and self._by_tenant[tenant] + count > self._share():
            raise Unavailable("The queue is full. Try again shortly.", code="queue_full")
        self._by_tenant[tenant] += count
        self.held += count
        try:
            yield
        finally:
            self.held -= count
            self._by_tenant[tenant] -= count
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]

    def _share(self) -> int:
        if self.held < self._limit:
            return self._limit // 2
        return self._limit // max(2, len(self._by_tenant)) if self.held < 2 * self._limit else 0
