"""From a request to a provider's job. With no tokenizer nothing is cut, and no token has a logprob."""

from collections.abc import Sequence

from partywall.core.conversation import Conversation, GenerationSettings
from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.jobs import Usage
from partywall.core.relay import Estimate, RelayedChat, RelayedEmbedding, estimate, estimate_texts
from partywall.core.truncation import Truncation
from partywall.core.vectors import Floats
from partywall.serving.batch import BatchSettings
from partywall.serving.catalog import HostedChat, HostedEmbedder
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.quota import NUMBER_BYTES, TOKEN_BYTES
from partywall.serving.reply import RelayedReply

_WIDEST_VECTOR = 4096  # for the memory that a reply may take


async def relay_chat(
    gate: Gate,
    context: RequestContext,
    model: HostedChat,
    conversation: Conversation,
    settings: GenerationSettings,
) -> RelayedReply:
    """Returns at the first result, so that a refusal or an early failure is never taken for a success."""
    fields = context.fields
    _report_truncation(settings.truncation, fields)
    for name, is_asked in (
        ("n", settings.n > 1),
        (fields.spelling("logprobs"), settings.logprobs is not None),
        ("prompt_logprobs", settings.prompt_logprobs is not None),
    ):
        if is_asked:
            fields.refuse(name, f"{name} is not supported on a provider's model.")
    size = await context.offload(lambda: estimate(conversation))
    job = RelayedChat(
        scope=context.caller.scope(model.identity, settings.narrowing),
        conversation=conversation,
        size=size,
        max_tokens=_max_tokens(model, size, settings),
        sampling=settings.sampling,
    )
    if settings.max_tokens not in (None, job.max_tokens):
        fields.ignore("max_tokens")
    context.memory.add(min(job.max_tokens, model.limit) * TOKEN_BYTES)
    events = gate.relay(context, model, job, settings.narrowing)
    context.cleanup.push_async_callback(events.aclose)
    return RelayedReply(model.name, await anext(events), events)


async def relay_embedding(
    gate: Gate,
    context: RequestContext,
    model: HostedEmbedder,
    inputs: Sequence[tuple[str, str | Sequence[int]]],
    settings: BatchSettings,
    dimensions: int | None,
) -> tuple[Sequence[Floats], Usage]:
    _report_truncation(settings.truncation, context.fields)
    if settings.pad:
        context.fields.refuse("padding", "padding is not supported on a provider's model.")
    texts = []
    for item, source in inputs:
        if not isinstance(source, str):
            raise InvalidRequest(
                f"{item} is token ids, and a provider's model takes text. "
                "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
                param=item,
            )
        texts.append(source)
    context.memory.add(len(texts) * min(dimensions or _WIDEST_VECTOR, _WIDEST_VECTOR) * NUMBER_BYTES)
    job = RelayedEmbedding(
        scope=context.caller.scope(model.identity, settings.narrowing),
        texts=texts,
        size=await context.offload(lambda: estimate_texts(texts)),
        dimensions=dimensions,
    )
    return await gate.embed(context, model, job, settings.narrowing)


def _report_truncation(truncation: Truncation, fields: FieldReport) -> None:
    name = fields.spelling("truncate_prompt_tokens")
    if truncation.keep == -1:  # which changes nothing of an input that fits, and one that doesn't is refused
        fields.ignore(name)
    elif truncation.keep is not None:
        fields.refuse(name, f"{name} is not supported on a provider's model.")


def _max_tokens(model: HostedChat, size: Estimate, settings: GenerationSettings) -> int:
    if settings.max_tokens is not None and not settings.up_to_window:
        return settings.max_tokens
    most = settings.max_tokens or model.config.default_max_tokens
    # The estimate may be too high, so where it leaves no room, the provider is left to judge.
    room = model.limit - (size.likely if size.likely < model.limit else size.least)
    return max(1, min(most, room))
