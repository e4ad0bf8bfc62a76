"""From prompts to a reply, streamed or whole. Chat and completions differ only in how a choice is written."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from starlette.responses import Response

from partywall.api.endpoint import Call
from partywall.api.exchange import Exchange
from partywall.api.generation.wire import GenerationRequest
from partywall.api.responses import JSONResponse
from partywall.api.served import ServedModel
from partywall.api.shares import LOGPROB_BYTES, TOKEN_BYTES
from partywall.api.streaming import EventStream
from partywall.core.errors import Fault, InvalidRequest
from partywall.core.jobs import (
    Constraint,
    Delta,
    Ending,
    Event,
    Generation,
    Prompt,
    Sampling,
    Usage,
    total_usage,
)
from partywall.core.tokens import Tokens
from partywall.core.truncation import fit
from partywall.text.trial import Trial

Json = dict[str, Any]

_TRIAL = Trial()
_QUICK_LOGPROBS = 256  # writing this many takes about as long as a hop to a thread


class ChoiceWriter(Protocol):
    """Writes one choice, as stream chunks or whole."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def chunks(self, event: Event) -> list[Json]: ...

    def whole(self, deltas: Sequence[Delta], ending: Ending) -> Json: ...


def fit_prompt(
    exchange: Exchange, tokens: Tokens, request: GenerationRequest, model: ServedModel, item: str
) -> tuple[Prompt, int]:
    """The prompt with its `max_tokens`, and how many of its tokens were cut."""
    fitting, asked = model.fitting(request), request.output_limit
    default = max(model.config.default_max_tokens, request.min_tokens)
    room = max(1, request.min_tokens) if asked is None else asked
    if asked is None and fitting.keep == -1 and len(tokens) + room > model.limit:
        room = max(room, min(default, model.limit // 2))  # a prompt that is cut anyway leaves room to reply
    fitted = fit(tokens, fitting, model.limit, output=room, item=item)
    max_tokens = min(default, model.limit - len(fitted.tokens)) if asked is None else asked
    exchange.memory.add(len(fitted.tokens) * TOKEN_BYTES)
    return Prompt(fitted.tokens, max_tokens), fitted.cut


async def reply(
    call: Call,
    model: ServedModel,
    request: GenerationRequest,
    job: Generation,
    writer: Callable[[int], ChoiceWriter],
) -> Response:
    if job.constraint:
        _refuse_what_would_break(job.constraint, job.sampling)
        await _TRIAL.check(job.constraint, job.scope.tenant.name)
    logprobs = _most_logprobs(job)
    call.exchange.memory.add(logprobs * LOGPROB_BYTES)
    events = call.gate.generate(call.exchange, model, job, request.narrowing)
    call.exchange.cleanup.push_async_callback(events.aclose)
    # The status waits for the first result, so that a refusal or an early failure is never a 200.
    results = _Results(job, await anext(events), events)
    writers = [writer(choice) for choice in range(job.choices)]
    head = {
        "id": f"{writers[0].id_prefix}-{call.exchange.id}",
        "created": int(time.time()),
        "model": model.name,
    }
    if request.stream:
        return EventStream(
            _chunks(call.exchange, head, results, writers, request.stream_options.include_usage)
        )

    deltas: list[list[Delta]] = [[] for _ in writers]
    choices: list[Json] = [{} for _ in writers]
    async for event in results:
        if isinstance(event, Delta):
            deltas[event.choice].append(event)
        else:
            write = partial(writers[event.choice].whole, deltas[event.choice], event)
            choices[event.choice] = (
                await call.exchange.offload(write, long=True) if logprobs > _QUICK_LOGPROBS else write()
            )
    return JSONResponse(
        {**head, "object": writers[0].whole_object, "choices": choices, "usage": results.usage}
    )


def _most_logprobs(job: Generation) -> int:
    if job.logprobs is None:
        return 0
    scored = sum(prompt.max_tokens + job.prompt_logprobs * len(prompt.tokens) for prompt in job.prompts)
    return scored * job.n * (1 + job.logprobs)


def _refuse_what_would_break(constraint: Constraint, sampling: Sampling) -> None:
    """Constrained JSON ends where the value does: a stop string would pass half of one off as whole."""
    for name in () if constraint.trigger else ("stop", "min_tokens", "ignore_eos"):
        if getattr(sampling, name):
            raise InvalidRequest(
                f"{name} can't go with a JSON response_format or a forced tool call.", param=name
            )


class _Results:
    """A backend's events, held to its contract: a reply is never whole unless every choice has ended."""

    def __init__(self, job: Generation, first: Event, rest: AsyncGenerator[Event, None]) -> None:
        self._job = job
        self._first = [first]
        self._rest = rest
        self._ended: dict[int, Usage] = {}

    def __aiter__(self) -> "_Results":
        return self

    async def __anext__(self) -> Event:
        event = self._first.pop() if self._first else await anext(self._rest, None)
        if event is None and len(self._ended) == self._job.choices:
            raise StopAsyncIteration
        if event is None or event.choice in self._ended:
            raise Fault("The backend did not end each choice once.")
        if isinstance(event, Ending):
            self._ended[event.choice] = event.usage
        return event

    @property
    def usage(self) -> Json:
        usage = total_usage(self._job, self._ended)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


async def _chunks(
    exchange: Exchange, head: Json, results: _Results, writers: Sequence[ChoiceWriter], include_usage: bool
) -> AsyncGenerator[Json, None]:
    head = {**head, "object": writers[0].chunk_object}
    async for event in results:
        write = partial(writers[event.choice].chunks, event)
        is_long = isinstance(event, Delta) and event.prompt_logprobs
        for chunk in await exchange.offload(write, long=True) if is_long else write():
            yield {**head, "choices": [chunk]}
    if include_usage:
        yield {**head, "choices": [], "usage": results.usage}
