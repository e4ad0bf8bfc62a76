"""OpenAI's Chat Completions."""

from starlette.responses import Response

from partywall.http.protocols.chat.request import ChatRequest
from partywall.http.protocols.chat.writer import ChatCompletion, ChatCompletionChunk, ChatWriter
from partywall.http.protocols.common.choices import head_of, streamed_reply, whole_reply
from partywall.http.transport.endpoint import Endpoint
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving


async def complete_chat(serving: Serving, context: RequestContext, request: ChatRequest) -> Response:
    """Continue a conversation."""
    conversation = await context.offload(request.conversation)
    settings = request.settings(
        max_tokens=request.output_limit,
        stop=request.stop,
        n=request.n,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
    )
    reply = await serving.chat.reply(context, conversation, settings)
    writer = ChatWriter(reply, settings)
    if request.stream:
        head = head_of(context, reply, "chatcmpl", "chat.completion.chunk")
        return streamed_reply(context, request, reply, head, writer.chunks)
    head = head_of(context, reply, "chatcmpl", "chat.completion")
    return await whole_reply(context, reply, lambda choices: head | writer.whole(choices))


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/chat/completions",
        complete_chat,
        request=ChatRequest,
        reply=ChatCompletion,
        event=ChatCompletionChunk,
        operation="chat",
        tasks=["generate"],
    )
]
