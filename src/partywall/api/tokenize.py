"""/tokenize and /detokenize"""

from typing import Literal, Self

from pydantic import model_validator
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.generation.messages import Messages, TemplateOptions, encode_chat
from partywall.api.generation.tools import Tools
from partywall.api.responses import JSONResponse
from partywall.api.served import ServedModel
from partywall.api.shares import TOKEN_BYTES
from partywall.api.wire import Ids, ModelRequest
from partywall.core.admission import check_ids
from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens
from partywall.core.truncation import fit


class TokenizeRequest(ModelRequest):
    prompt: str | None = None
    text_pair: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"
    return_token_strs: bool = False
    return_token_type_ids: bool = False
    return_attention_mask: bool = False
    return_offsets_mapping: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Send either prompt or messages")
        if self.messages and (self.text_pair is not None or self.return_offsets_mapping):
            raise ValueError("text_pair and return_offsets_mapping go only with prompt")
        if (self.tools or self.chat_template_kwargs) and not self.messages:
            raise ValueError("tools and chat_template_kwargs go only with messages")
        return self


class DetokenizeRequest(ModelRequest):
    tokens: Ids

    @model_validator(mode="after")
    def _cuts_nothing(self) -> Self:
        if self.truncate_prompt_tokens is not None:
            raise ValueError("truncate_prompt_tokens doesn't apply to this route")
        return self


async def tokenize(call: Call, request: TokenizeRequest) -> Response:
    """The tokens that the model would be given."""
    model = call.catalog.find(call.exchange.caller, request.model)

    def prepare() -> Response:
        tokens = _encode(model, request)
        fitting = model.fitting(request, pad=request.padding == "max_length")
        # Counting is how a client learns that a text is too long, so length alone is no error here.
        if fitting.keep is not None or fitting.pad:
            item = "messages" if request.messages else "prompt"
            partner = "text_pair" if request.text_pair else None
            fitted = fit(tokens, fitting, model.limit, item=item, partner=partner)
            call.exchange.report_cut(fitted.cut)
            tokens = fitted.tokens
        call.exchange.memory.add(len(tokens) * TOKEN_BYTES)
        body: dict[str, object] = {"count": len(tokens), "max_model_len": model.limit, "tokens": tokens.ids}
        if request.return_token_strs:
            body["token_strs"] = [model.tokenizer.vocabulary.label(token_id) for token_id in tokens.ids]
        if request.return_token_type_ids:
            body["token_type_ids"] = tokens.segment_ids
        if request.return_attention_mask:
            body["attention_mask"] = tokens.mask
        if request.return_offsets_mapping:
            body["offset_mapping"] = tokens.offsets
        return JSONResponse(body)

    async with call.gate.metered(call.exchange, model):
        return await call.exchange.offload(prepare)


async def detokenize(call: Call, request: DetokenizeRequest) -> Response:
    """The text of some tokens."""
    model = call.catalog.find(call.exchange.caller, request.model)

    def decode() -> Response:
        if len(request.tokens) > (most := model.tokenizer.most_tokens):
            raise InvalidRequest(f"tokens may have at most {most} items.", param="tokens")
        call.exchange.memory.add(len(request.tokens) * TOKEN_BYTES)
        check_ids(request.tokens, model.backend.capacity.vocab_size, "tokens")
        return JSONResponse({"prompt": model.tokenizer.decode(request.tokens)})

    async with call.gate.metered(call.exchange, model):
        return await call.exchange.offload(decode)


def _encode(model: ServedModel, request: TokenizeRequest) -> Tokens:
    if request.messages:
        return encode_chat(
            model,
            request.messages,
            request.chat_template_kwargs,
            request.add_generation_prompt,
            request.tools,
        )
    if model.task == "generate" and request.text_pair is None:
        return model.tokenizer.encode_raw(request.prompt or "", frame=request.add_special_tokens)
    if model.task != "generate" and request.add_special_tokens:
        return model.roles.encode(request.prompt or "", request.text_pair)
    return model.tokenizer.encode(request.prompt or "", request.text_pair, frame=request.add_special_tokens)


ENDPOINTS = [
    Endpoint("/tokenize", tokenize, TokenizeRequest),
    Endpoint("/detokenize", detokenize, DetokenizeRequest),
]
