"""OpenAI's Responses."""

from collections.abc import AsyncGenerator

from starlette.responses import Response

from partywall.core.conversation import Message
from partywall.core.scope import Narrowing
from partywall.http.protocols.responses.items import ItemReference, as_messages
from partywall.http.protocols.responses.request import InputTokensRequest, ResponseRequest
from partywall.http.protocols.responses.shapes import (
    DeletedResponse,
    InputTokenCount,
    ResponseEvent,
    ResponseObject,
)
from partywall.http.protocols.responses.writer import ResponseWriter
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.events import EventStream, ServerEvent
from partywall.http.transport.json_response import JSONResponse
from partywall.http.transport.wire import Label, Wire
from partywall.serving.context import RequestContext
from partywall.serving.kept import KeptResponses
from partywall.serving.services import Serving


class ResponseQuery(Wire):
    inert = {"stream": ["false"]}
    hints = {"include", "include[]", "include_obfuscation"}

    id: str
    user: Label | None = None
    safety_identifier: Label | None = None

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(user=self.user, safety_identifier=self.safety_identifier)


async def create_response(serving: Serving, context: RequestContext, request: ResponseRequest) -> Response:
    """Continue a conversation, and keep the response unless `store` is false."""
    kept = serving.kept(context, request.narrowing)
    history = await _history(kept, context, request)
    conversation = await context.offload(lambda: request.conversation(history))
    repeated = await context.offload(request.repeated)
    store = request.store and kept.agree_to_keep()
    settings = request.settings(max_tokens=request.max_output_tokens, logprobs=request.logprobs)
    reply = await serving.chat.reply(context, conversation, settings)
    writer = ResponseWriter(context.id, request, reply, repeated, store=store)

    async def events() -> AsyncGenerator[list[ServerEvent], None]:
        yield writer.start()
        async for event in reply:
            yield writer.write(event)
        # Before the last event, on which a client may at once refer to it.
        yield writer.finish(was_kept=store and await kept.keep(writer.finished(), history))

    if request.stream:
        return EventStream(events(), padded=request.padded, on_failure=writer.fail)
    async for _ in events():
        pass
    return JSONResponse(writer.response())


async def count_input_tokens(
    serving: Serving, context: RequestContext, request: InputTokensRequest
) -> Response:
    """How many tokens the prompt of this request has."""
    model = serving.catalog.generator(context.caller, request.model)
    history = await _history(serving.kept(context, request.narrowing), context, request)
    conversation = await context.offload(lambda: request.conversation(history))
    tokens = await serving.tokenizing.encode(context, model, conversation, request.cutting)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": len(tokens)})


async def show_response(serving: Serving, context: RequestContext, query: ResponseQuery) -> Response:
    """A kept response. Where a tenant's users are isolated, name its user."""
    body = await serving.kept(context, query.narrowing).body(query.id)
    return Response(body, media_type=JSONResponse.media_type)


async def delete_response(serving: Serving, context: RequestContext, query: ResponseQuery) -> Response:
    """Destroy a kept response."""
    await serving.kept(context, query.narrowing).delete(query.id)
    return JSONResponse({"id": query.id, "object": "response", "deleted": True})


async def _history(
    kept: KeptResponses, context: RequestContext, request: InputTokensRequest
) -> list[Message]:
    """All the messages but the instructions, which are not handed on."""
    previous, items = request.previous_response_id, request.input
    earlier = [] if previous is None else await kept.history(previous)
    if isinstance(items, str):
        return [*earlier, Message("user", items)]
    referred = await kept.items([item.reference() for item in items if isinstance(item, ItemReference)])
    return earlier + await context.offload(lambda: as_messages(items, referred))


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/responses",
        create_response,
        request=ResponseRequest,
        reply=ResponseObject,
        event=ResponseEvent,
        operation="chat",
        tasks=["generate"],
    ),
    Endpoint(
        "POST",
        "/v1/responses/input_tokens",
        count_input_tokens,
        request=InputTokensRequest,
        reply=InputTokenCount,
        tasks=["generate"],
    ),
    Endpoint("GET", "/v1/responses/{id}", show_response, request=ResponseQuery, reply=ResponseObject),
    Endpoint("DELETE", "/v1/responses/{id}", delete_response, request=ResponseQuery, reply=DeletedResponse),
]
