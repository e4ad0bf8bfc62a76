"""Continues a conversation. Every chat protocol comes here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, cast

from partywall.core.conversation import Conversation, GenerationSettings, JsonOutput, Message, NamedTool, Tool
from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.jobs import Constraint, TokenPrompt
from partywall.core.tokens import Tokens
from partywall.serving.catalog import Catalog, HostedChat, ServedGenerator, ServedModel
from partywall.serving.constraints import forced_constraint, format_constraint, strict_constraint
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.generation import fit_prompt, generate
from partywall.serving.reasoning import template_settings
from partywall.serving.relaying import relay_chat
from partywall.serving.reply import Reply
from partywall.text.formats import PLAIN
from partywall.text.formats.forced import FORCED
from partywall.text.replies.format import ReplyFormat
from partywall.text.replies.reader import ReplyReader
from partywall.text.template import ChatTemplate

MAX_MESSAGES = 4096
MAX_TOOLS = 128


@dataclass(frozen=True, slots=True)
class _Plan:
    """How the reply is held to a conversation's tools and output format, and read."""

    constraint: Constraint | None
    form: ReplyFormat


class Chat:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate

    async def reply(
        self, context: RequestContext, conversation: Conversation, settings: GenerationSettings
    ) -> Reply:
        model = self._catalog.find(context.caller, settings.model, ["generate"])
        check_conversation(conversation)
        if isinstance(model, HostedChat):
            return await relay_chat(self._gate, context, model, conversation, settings)
        return await self._generate(context, cast(ServedGenerator, model), conversation, settings)

    async def _generate(
        self,
        context: RequestContext,
        model: ServedGenerator,
        conversation: Conversation,
        settings: GenerationSettings,
    ) -> Reply:
        template, fields = _template_of(model), context.fields

        def prepare() -> tuple[_Plan, TokenPrompt]:
            return _plan(conversation, template, fields), prompt_of(context, model, conversation, settings)

        plan, prompt = await context.offload(prepare)
        begun = "" if conversation.is_structured else template.begun(prompt.tokens)
        is_answering = conversation.is_structured or (conversation.ending == "continue" and not begun)
        new_reader = partial(
            ReplyReader,
            plan.form,
            {tool.name: tool.parameters for tool in _shown_tools(conversation)},
            model.tokenizer.controls.aliases,
            begun=begun,
            tags=() if is_answering else template.reasoning_tags,
            parallel=conversation.parallel_tool_calls,
            spells_hidden=template.reply_format is not template.found_format,
        )
        return await generate(
            self._gate,
            context,
            model,
            [prompt],
            settings,
            constraint=plan.constraint,
            new_reader=new_reader,
            new_message=conversation.ending != "continue",
        )


def prompt_of(
    context: RequestContext, model: ServedGenerator, conversation: Conversation, settings: GenerationSettings
) -> TokenPrompt:
    tokens = encode(model, conversation, context.fields)
    return fit_prompt(context, model, tokens, settings, context.fields.spelling("messages"))


def encode(model: ServedModel, conversation: Conversation, fields: FieldReport) -> Tokens:
    """The prompt, before any of it is cut."""
    template, structured = _template_of(model), conversation.is_structured
    check_conversation(conversation)
    # An image in the request itself has been refused already. A kept response may hold one too.
    if not fields.has_refusals and any(message.images for message in conversation.messages):
        fields.refuse_media(fields.spelling("messages"), "images")
    fields.ignore_signatures()
    settings = template_settings(template, conversation, fields, structured=structured)
    messages = [_for_template(message) for message in _results_in_order(conversation.messages)]
    if template.folds_system_messages(messages):
        fields.ignore(f"{fields.spelling('messages')}.role")
    return template.encode(
        messages,
        tools=[_tool_for_template(tool) for tool in _shown_tools(conversation)],
        options=settings.options,
        add_generation_prompt=conversation.ending == "new_reply",
        continue_final_message=conversation.ending == "continue",
        may_think=settings.may_think,
        structured=structured,
    )


def _template_of(model: ServedModel) -> ChatTemplate:
    if not isinstance(model, ServedGenerator) or model.template is None:
        raise InvalidRequest(
            f"The model {model.name} has no chat template, so it takes no messages.", param="messages"
        )
    return model.template


def check_conversation(conversation: Conversation) -> None:
    messages, tools = conversation.messages, conversation.tools
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(f"A conversation must have from 1 to {MAX_MESSAGES} messages.", param="messages")
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"tools: there may be at most {MAX_TOOLS}.", param="tools")
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidRequest("tools: two tools have the same name.", param="tools")
    if conversation.forces_call and not _allowed_tools(conversation):
        raise InvalidRequest(
            "tool_choice asks for a tool that is not in tools, or is hosted and so ignored.",
            param="tool_choice",
        )
    if conversation.ending == "continue" and (messages[-1].tool_calls or conversation.is_structured):
        raise InvalidRequest(
            "The last message can't be continued if it has tool calls, or with structured output or a forced "
            "tool call.",
            param="messages",
        )


def _allowed_tools(conversation: Conversation) -> list[Tool]:
    choice = conversation.tool_choice
    return [
        tool for tool in conversation.tools if not isinstance(choice, NamedTool) or tool.name == choice.name
    ]


def _shown_tools(conversation: Conversation) -> Sequence[Tool]:
    """A model that isn't shown tools doesn't try to call them."""
    return () if conversation.tool_choice == "none" else conversation.tools


def _plan(conversation: Conversation, template: ChatTemplate, fields: FieldReport) -> _Plan:
    tools, choice, output_format = conversation.tools, conversation.tool_choice, conversation.output_format
    if choice == "none" or (choice == "auto" and not tools):
        return _Plan(
            format_constraint(output_format, fields), PLAIN if output_format else template.reply_format
        )

    form = template.reply_format
    # A model whose template has no way to write two calls in a turn never learned to.
    parallel = conversation.parallel_tool_calls and template.tool_support.shows_parallel_calls
    if choice != "auto":
        if output_format:
            fields.ignore(fields.spelling("response_format"))
        several = parallel and not isinstance(choice, NamedTool)
        return _Plan(forced_constraint(_allowed_tools(conversation), several, None, fields), FORCED)
    if isinstance(output_format, JsonOutput):
        return _Plan(forced_constraint(tools, parallel, output_format, fields), FORCED)
    if output_format:
        raise InvalidRequest(
            "A reply held to a pattern or to choices can't call tools.", param="response_format"
        )
    if form.calls is None or not (form.written or template.tool_support.shows_tools):
        raise InvalidRequest(
            "This model writes tool calls in a format that the server can't read. "
            "Set tool_choice to required or none, or name a tool.",
            param="tool_choice",
        )
    return _Plan(strict_constraint(tools, form.calls.syntax, fields), form)


def _results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """A client pairs a result with its call by id, and most templates only by its place."""
    places: dict[str | None, int] = {}
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if are_results:
            group.sort(key=lambda result: places.get(result.tool_call_id, len(places)))
        elif calls := group[-1].tool_calls:
            places = {call.id: place for place, call in enumerate(calls)}
        yield from group


def _for_template(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "reasoning_content": message.reasoning, "tool_calls": calls}
    return {
        "role": message.role,
        "content": message.content,
        **{key: value for key, value in optional.items() if value},
        **({"tool_call_id": message.tool_call_id} if message.role == "tool" else {}),
    }


def _tool_for_template(tool: Tool) -> dict[str, Any]:
    return {"function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters}}
