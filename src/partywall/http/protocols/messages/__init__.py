"""Anthropic's Messages."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.http.protocols.messages.errors import MESSAGES_ERRORS, error_events
from partywall.http.protocols.messages.request import CountTokensRequest, MessagesRequest
from partywall.http.protocols.messages.writer import PING, AssistantMessage, MessagesEvent, MessageWriter
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.events import EventStream, ServerEvent
from partywall.http.transport.json_response import JSONResponse
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving


class TokenCount(TypedDict):
    input_tokens: int


async def create_message(serving: Serving, context: RequestContext, request: MessagesRequest) -> Response:
    """Continue a conversation, in Anthropic's protocol."""
    conversation = await context.offload(lambda: request.conversation(context.fields))
    settings = request.settings(max_tokens=request.max_tokens, stop=request.stop_sequences)
    # The protocol requires max_tokens, so clients make one up, and it has a stop reason for a full window.
    reply = await serving.chat.reply(context, conversation, replace(settings, up_to_window=True))
    writer = MessageWriter(f"msg_{context.id}", reply, request.max_tokens)

    async def events() -> AsyncGenerator[list[ServerEvent], None]:
        yield writer.start()
        async for event in reply:
            yield writer.write(event)

    if request.stream:
        return EventStream(events(), padded=request.padded, on_failure=error_events, ping=PING)
    async for event in reply:
        writer.write(event)
    return JSONResponse(writer.message())


async def count_tokens(serving: Serving, context: RequestContext, request: CountTokensRequest) -> Response:
    """How many tokens the prompt of these messages has."""
    model = serving.catalog.generator(context.caller, request.model)
    conversation = await context.offload(lambda: request.conversation(context.fields))
    tokens = await serving.tokenizing.encode(context, model, conversation, request.cutting)
    return JSONResponse({"input_tokens": len(tokens)})


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/messages",
        create_message,
        request=MessagesRequest,
        reply=AssistantMessage,
        event=MessagesEvent,
        operation="chat",
        tasks=["generate"],
        errors=MESSAGES_ERRORS,
    ),
    Endpoint(
        "POST",
        "/v1/messages/count_tokens",
        count_tokens,
        request=CountTokensRequest,
        reply=TokenCount,
        tasks=["generate"],
        errors=MESSAGES_ERRORS,
    ),
]
