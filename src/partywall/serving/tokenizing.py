"""Text to tokens and back, as a model would be given them. It is metered, though no backend works."""

from collections.abc import Sequence
from dataclasses import dataclass

from partywall.core.admission import check_ids
from partywall.core.conversation import Conversation
from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens
from partywall.core.truncation import Truncation, fit
from partywall.serving import chat
from partywall.serving.catalog import ServedPooler, TokenizedModel
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.quota import TOKEN_BYTES


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainText:
    text: str
    pair: str | None = None
    add_special_tokens: bool = True


class Tokenizing:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def encode(
        self,
        context: RequestContext,
        model: TokenizedModel,
        source: Conversation | PlainText,
        truncation: Truncation,
        *,
        pad: bool = False,
    ) -> Tokens:
        """Counting is how a client learns that a text is too long, so length alone is no error here."""

        def encode() -> Tokens:
            if isinstance(source, Conversation):
                tokens = chat.encode(model, source, context.fields)
                item, partner = context.fields.spelling("messages"), None
            else:
                tokens = _encode_text(model, source)
                item, partner = "prompt", "text_pair" if source.pair else None
            context.fields.raise_refusals()
            fitting = model.fitting(truncation, pad=pad)
            if fitting.keep is not None or fitting.pad:
                fitted = fit(tokens, fitting, model.limit, item=item, partner=partner)
                tokens, context.cut_tokens = fitted.tokens, fitted.cut
            context.memory.add(len(tokens) * TOKEN_BYTES)
            return tokens

        async with self._gate.metered(context, model):
            return await context.offload(encode)

    async def decode(self, context: RequestContext, model: TokenizedModel, ids: Sequence[int]) -> str:
        def decode() -> str:
            if len(ids) > (most := model.tokenizer.most_tokens):
                raise InvalidRequest(f"tokens may have at most {most} items.", param="tokens")
            context.memory.add(len(ids) * TOKEN_BYTES)
            check_ids(ids, model.backend.capacity.vocab_size, "tokens")
            return model.tokenizer.decode(ids)

        async with self._gate.metered(context, model):
            return await context.offload(decode)


def _encode_text(model: TokenizedModel, source: PlainText) -> Tokens:
    if isinstance(model, ServedPooler):
        if source.add_special_tokens:
            return model.roles.encode(source.text, source.pair)
    elif source.pair is None:
        return model.tokenizer.encode_raw(source.text, frame=source.add_special_tokens)
    return model.tokenizer.encode(source.text, source.pair, frame=source.add_special_tokens)
