"""/v1/completions"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.generation.replies import Json, fit_prompt, reply
from partywall.api.generation.tools import format_constraint
from partywall.api.generation.wire import Alternatives, GenerationRequest
from partywall.api.served import ServedModel
from partywall.api.shares import BODY_BYTE_BYTES
from partywall.api.wire import ANY, Ids
from partywall.core.admission import MAX_CHOICES
from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Delta, Ending, Event, Generation, Logprob, Prompt
from partywall.core.tokens import Tokens


class CompletionRequest(GenerationRequest):
    inert: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.inert,
        "suffix": [""],
        "parallel_tool_calls": ANY,
    }

    prompt: str | Ids | Annotated[list[str | Ids], Field(max_length=MAX_CHOICES, fail_fast=True)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each a string or a list of ids."""
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_list else [self.prompt]


async def completions(call: Call, request: CompletionRequest) -> Response:
    """Continue raw text. The prompt is the caller's own template, so control tokens in it are real."""
    caller = call.exchange.caller
    model = call.catalog.find(caller, request.model, ["generate"])
    sources = request.prompts

    def prepare(index: int) -> tuple[Prompt, int, str]:
        source, item = sources[index], f"prompt[{index}]" if len(sources) > 1 else "prompt"
        if not source:
            raise InvalidRequest(f"{item} is empty.", param=item)
        is_text = isinstance(source, str)
        tokens = (
            model.tokenizer.encode_raw(source, frame=request.add_special_tokens)
            if is_text
            else Tokens.from_ids(source)
        )
        prompt, cut = fit_prompt(call.exchange, tokens, request, model, item)
        echo = ""
        if request.echo:
            echo = source if is_text and not cut else model.tokenizer.decode(prompt.tokens.ids)
            call.exchange.memory.add(len(echo) * request.n * BODY_BYTE_BYTES)
        return prompt, cut, echo

    prompts, cuts, echoes = zip(
        *await call.exchange.offload(lambda: list(map(prepare, range(len(sources))))), strict=True
    )
    call.exchange.report_cut(sum(cuts))
    constraint = None
    if request.response_format:
        constraint = await call.exchange.offload(lambda: format_constraint(request.response_format))
    job = Generation(
        caller.scope(model.identity, request.narrowing),
        prompts,
        request.sampling,
        n=request.n,
        logprobs=request.logprobs,
        prompt_logprobs=request.echo and request.logprobs is not None,
        constraint=constraint,
    )

    def writer(choice: int) -> _Writer:
        index = choice // request.n
        return _Writer(model, job, prompts[index].tokens.ids[0], echoes[index])

    return await reply(call, model, request, job, writer)


class _Writer:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, job: Generation, first_id: int, echo: str) -> None:
        self._vocabulary = model.tokenizer.vocabulary
        self._wants_logprobs = job.logprobs is not None
        self._echo = echo
        self._unscored = [first_id] if job.prompt_logprobs else []  # nothing precedes the first token
        self._offset = 0

    def chunks(self, event: Event) -> list[Json]:
        if isinstance(event, Ending):
            return [self.whole([], event)]
        return (
            [self._choice(event.choice, [event], None)] if event.text or event.logprobs or self._echo else []
        )

    def whole(self, deltas: Sequence[Delta], ending: Ending) -> Json:
        return self._choice(ending.choice, deltas, ending.reason)

    def _choice(self, index: int, deltas: Sequence[Delta], reason: str | None) -> Json:
        text, self._echo = self._echo + "".join(delta.text for delta in deltas), ""
        scored = [logprob for delta in deltas for logprob in (*delta.prompt_logprobs, *delta.logprobs)]
        logprobs = self._logprobs(scored) if self._wants_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, scored: Sequence[Logprob]) -> Json:
        label = self._vocabulary.label
        unscored, self._unscored = self._unscored, []
        ids = [*unscored, *(logprob.token_id for logprob in scored)]
        offsets = []
        for token_id in ids:
            offsets.append(self._offset)
            # Each character counts at its first byte, whichever tokens hold the rest.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.visible(token_id))
        nulls = [None] * len(unscored)
        return {
            "tokens": [label(token_id) for token_id in ids],
            "token_logprobs": [*nulls, *(logprob.value for logprob in scored)],
            "top_logprobs": [
                *nulls,
                *({label(n): value for n, value in (*p.top, (p.token_id, p.value))} for p in scored),
            ],
            "text_offset": offsets,
        }


ENDPOINTS = [Endpoint("/v1/completions", completions, CompletionRequest)]
