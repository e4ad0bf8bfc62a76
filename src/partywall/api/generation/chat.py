"""/v1/chat/completions"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import model_validator
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.generation.messages import Messages, TemplateOptions, encode_chat
from partywall.api.generation.replies import Json, fit_prompt, reply
from partywall.api.generation.wire import Alternatives, GenerationRequest
from partywall.core.jobs import Delta, Ending, Event, Generation, Prompt
from partywall.text.vocabulary import Vocabulary


class ChatRequest(GenerationRequest):
    inert: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.inert,
        "echo": [False],
        "modalities": [["text"]],
        "add_special_tokens": [False],
        "continue_final_message": [False],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
    }

    messages: Messages
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.output_limit == 0:
            raise ValueError("max_tokens must be at least 1")
        return self


async def chat(call: Call, request: ChatRequest) -> Response:
    """Continue a conversation."""
    caller = call.exchange.caller
    model = call.catalog.find(caller, request.model, ["generate"])

    def prepare() -> tuple[Prompt, int]:
        tokens = encode_chat(
            model, request.messages, request.chat_template_kwargs, request.add_generation_prompt
        )
        return fit_prompt(tokens, request, model, "messages")

    prompt, cut = await call.exchange.offload(prepare)
    call.exchange.report_cut(cut)
    job = Generation(
        caller.scope(model.identity, request.narrowing),
        (prompt,),
        request.sampling,
        n=request.n,
        logprobs=request.top_logprobs if request.logprobs else None,
        chat=True,
    )
    return await reply(
        call, model, request, job, lambda _: _Writer(model.tokenizer.vocabulary, request.logprobs)
    )


class _Writer:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._wants_logprobs = logprobs
        self._opened = False

    def chunks(self, event: Event) -> list[Json]:
        empty = {"index": event.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks = [] if self._opened else [empty | {"delta": {"role": "assistant", "content": ""}}]
        self._opened = True
        if isinstance(event, Ending):
            chunks.append(empty | {"finish_reason": event.reason})
        elif event.text or event.logprobs:
            chunks.append(empty | {"delta": {"content": event.text}, "logprobs": self._logprobs([event])})
        return chunks

    def whole(self, deltas: Sequence[Delta], ending: Ending) -> Json:
        return {
            "index": ending.choice,
            "message": {"role": "assistant", "content": "".join(delta.text for delta in deltas)},
            "logprobs": self._logprobs(deltas),
            "finish_reason": ending.reason,
        }

    def _logprobs(self, deltas: Sequence[Delta]) -> Json | None:
        if not self._wants_logprobs:
            return None
        content = [
            self._token(chosen.token_id, chosen.value)
            | {"top_logprobs": [self._token(*top) for top in chosen.top]}
            for delta in deltas
            for chosen in delta.logprobs
        ]
        return {"content": content}

    def _token(self, token_id: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {
            "token": vocabulary.label(token_id),
            "logprob": logprob,
            "bytes": list(vocabulary.visible(token_id)),
        }


ENDPOINTS = [Endpoint("/v1/chat/completions", chat, ChatRequest)]
