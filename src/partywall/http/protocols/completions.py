"""OpenAI's Completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.admission import MAX_CHOICES
from partywall.core.jobs import Logprob
from partywall.core.replies import ReplyEnd, ReplyEvent, Text
from partywall.http.protocols.common.choices import (
    ChoiceChunk,
    ChoicesReply,
    ChoicesRequest,
    ChoicesUsage,
    head_of,
    streamed_reply,
    whole_reply,
)
from partywall.http.protocols.common.generation import Alternatives
from partywall.http.protocols.common.logprobs import PromptLogprobs, prompt_logprobs
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import Json
from partywall.http.transport.wire import Ids
from partywall.serving.completions import Echo
from partywall.serving.context import RequestContext
from partywall.serving.reply import TokenReply, WholeChoice
from partywall.serving.services import Serving
from partywall.text.vocabulary import count_characters


class CompletionRequest(ChoicesRequest):
    inert = {"suffix": [""]}
    hints = {"parallel_tool_calls"}

    prompt: str | Ids | Annotated[list[str | Ids], Field(max_length=MAX_CHOICES, fail_fast=True)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each a string or a list of ids."""
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_list else [self.prompt]


async def complete(serving: Serving, context: RequestContext, request: CompletionRequest) -> Response:
    """Continue raw text. The prompt is the caller's own template, so control tokens in it are real."""
    echoed_logprobs = request.logprobs if request.echo else None
    settings = request.settings(
        max_tokens=request.output_limit,
        stop=request.stop,
        n=request.n,
        logprobs=request.logprobs,
        prompt_logprobs=echoed_logprobs if request.prompt_logprobs is None else request.prompt_logprobs,
    )
    reply, echoes = await serving.completions.reply(
        context,
        request.prompts,
        settings,
        output_format=request.output_format,
        add_special_tokens=request.add_special_tokens,
        echo=request.echo,
    )
    writers = [
        _ChoiceWriter(request, reply, echo, prompt)
        for prompt, echo in enumerate(echoes)
        for _ in range(request.n)
    ]
    head = head_of(context, reply, "cmpl", "text_completion")
    if request.stream:
        return streamed_reply(
            context, request, reply, head, lambda event: writers[event.choice].chunks(event)
        )
    return await whole_reply(
        context,
        reply,
        lambda choices: head | {"choices": [writers[each.end.choice].whole(each) for each in choices]},
    )


class _ChoiceWriter:
    def __init__(self, request: CompletionRequest, reply: TokenReply, echo: Echo, prompt: int) -> None:
        self._request = request
        self._reply = reply
        self._vocabulary = reply.vocabulary
        self._first_id = reply.prompts[prompt].tokens.ids[0]
        self._echo: Echo | None = echo if request.echo else None  # until it is written
        self._offset = len(echo.text)

    def chunks(self, event: ReplyEvent) -> list[ChoiceChunk]:
        if isinstance(event, ReplyEnd):
            choice = self._choice(event.choice, "", (), ())
            choice["finish_reason"] = event.reason
        elif event.parts or event.logprobs or self._echo:
            text = "".join(part.text for part in event.parts if isinstance(part, Text))
            choice = self._choice(event.choice, text, event.logprobs, event.prompt_logprobs)
        else:
            return []
        return [(choice, [choice["text"], *(choice["logprobs"] or {}).values()])]

    def whole(self, whole: WholeChoice) -> Json:
        choice = self._choice(whole.end.choice, whole.message.content, whole.logprobs, whole.prompt_logprobs)
        if (alternatives := self._request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = prompt_logprobs(self._reply, whole.prompt_logprobs, alternatives)
        return choice | {"finish_reason": whole.end.reason}

    def _choice(self, index: int, text: str, output: Sequence[Logprob], prompt: Sequence[Logprob]) -> Json:
        echo, self._echo = self._echo, None
        logprobs = None if self._request.logprobs is None else self._logprobs(echo, prompt, output)
        return {
            "index": index,
            "text": echo.text + text if echo else text,
            "logprobs": logprobs,
            "finish_reason": None,
        }

    def _logprobs(self, echo: Echo | None, prompt: Sequence[Logprob], output: Sequence[Logprob]) -> Json:
        label, alternatives = self._vocabulary.label, self._request.logprobs
        widths = (count_characters(self._vocabulary.visible(each.token_id)) for each in output)
        *offsets, self._offset = accumulate(widths, initial=self._offset)
        scored = [*prompt, *output] if echo else output
        unscored = [self._first_id] if echo else []  # nothing precedes the first token
        nulls = [None] * len(unscored)
        tops = ((*each.top[:alternatives], (each.token_id, each.value)) for each in scored)
        return {
            "tokens": [*map(label, unscored), *(label(each.token_id) for each in scored)],
            "token_logprobs": [*nulls, *(each.value for each in scored)],
            "top_logprobs": [*nulls, *({label(token_id): value for token_id, value in top} for top in tops)],
            "text_offset": [*echo.offsets, *offsets] if echo else offsets,
        }


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    finish_reason: Literal["stop", "length"] | None


class _Completion(ChoicesReply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Completion(_Completion):
    usage: ChoicesUsage


class CompletionChunk(_Completion):
    usage: NotRequired[ChoicesUsage]


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/completions",
        complete,
        request=CompletionRequest,
        reply=Completion,
        event=CompletionChunk,
        operation="text_completion",
        tasks=["generate"],
    )
]
