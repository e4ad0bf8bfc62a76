"""/v1/chat/completions"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.generation.chat_writer import ChatWriter
from partywall.api.generation.messages import Messages, TemplateOptions, encode_chat, template_of
from partywall.api.generation.replies import fit_prompt, reply
from partywall.api.generation.tools import (
    NamedTool,
    TextFormat,
    Tool,
    Tools,
    forced_constraint,
    format_constraint,
    strict_constraint,
)
from partywall.api.generation.wire import Alternatives, GenerationRequest
from partywall.core.errors import InvalidRequest
from partywall.core.jobs import Constraint, Generation, Prompt
from partywall.text.calls import FORCED, LLAMA, CallFormat
from partywall.text.reply import ReplyReader
from partywall.text.template import ChatTemplate


class ChatRequest(GenerationRequest):
    inert: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.inert,
        "echo": [False],
        "modalities": [["text"]],
        "add_special_tokens": [False],
        "continue_final_message": [False],
    }

    messages: Messages
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.output_limit == 0:
            raise ValueError("max_tokens must be at least 1")
        return self


@dataclass(frozen=True, slots=True)
class _Plan:
    """What a request's tools, tool_choice and response_format come to."""

    constraint: Constraint | None
    shown: Sequence[Tool] = ()  # in the prompt
    form: CallFormat | None = None  # of the calls to look for in the reply

    @property
    def all_json(self) -> bool:
        return self.constraint is not None and self.constraint.trigger is None


async def chat(call: Call, request: ChatRequest) -> Response:
    """Continue a conversation."""
    caller = call.exchange.caller
    model = call.catalog.find(caller, request.model, ["generate"])
    template, options = template_of(model), request.chat_template_kwargs

    def prepare() -> tuple[_Plan, Prompt, int]:
        plan = _plan(request, template)
        if plan.all_json and options.get("enable_thinking"):
            raise InvalidRequest(
                "enable_thinking can't go with a JSON response_format or a forced tool call.",
                param="chat_template_kwargs",
            )
        tokens = encode_chat(
            model,
            request.messages,
            options,
            request.add_generation_prompt,
            plan.shown,
            may_think=not plan.all_json,
        )
        return plan, *fit_prompt(call.exchange, tokens, request, model, "messages")

    plan, prompt, cut = await call.exchange.offload(prepare)
    call.exchange.report_cut(cut)
    job = Generation(
        caller.scope(model.identity, request.narrowing),
        (prompt,),
        request.sampling,
        n=request.n,
        logprobs=request.top_logprobs if request.logprobs else None,
        chat=True,
        constraint=plan.constraint,
    )
    thinking = "never" if plan.all_json else template.thinking(prompt.tokens)
    names = {tool.function.name for tool in plan.shown}

    def writer(_: int) -> ChatWriter:
        reader = ReplyReader(thinking, plan.form, names, parallel=request.parallel_tool_calls)
        return ChatWriter(reader, model.tokenizer.vocabulary, request.logprobs)

    return await reply(call, model, request, job, writer)


def _plan(request: ChatRequest, template: ChatTemplate) -> _Plan:
    tools, choice = request.tools, request.tool_choice
    # A model that isn't shown tools doesn't try to call them.
    if choice == "none" or (choice == "auto" and not tools):
        return _Plan(format_constraint(request.response_format))

    form = template.tool_support.form
    # Llama's templates refuse a message with two calls, so the client could never send one back.
    parallel = request.parallel_tool_calls and form is not LLAMA
    if choice != "auto":
        named = isinstance(choice, NamedTool) and choice.function.name
        allowed = [tool for tool in tools if not named or tool.function.name == named]
        if not allowed:
            raise InvalidRequest("tool_choice asks for a tool that is not in tools.", param="tool_choice")
        return _Plan(forced_constraint(allowed, parallel and not named, None), tools, FORCED)
    if request.response_format and not isinstance(request.response_format, TextFormat):
        return _Plan(forced_constraint(tools, parallel, request.response_format), tools, FORCED)
    if form is None:
        raise InvalidRequest(
            "This model writes tool calls in a format that the server can't read. "
            "Set tool_choice to required or none, or name a tool.",
            param="tool_choice",
        )
    return _Plan(strict_constraint(tools, form), tools, form)


ENDPOINTS = [Endpoint("/v1/chat/completions", chat, ChatRequest)]
