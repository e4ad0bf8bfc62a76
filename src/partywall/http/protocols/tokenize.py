"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Literal, NotRequired, Self

from pydantic import model_validator
from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.conversation import Conversation
from partywall.http.protocols.chat.request import ChatMessages, PromptFields
from partywall.http.protocols.common.request import ModelRequest
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import JSONResponse
from partywall.http.transport.wire import Ids, Label, Wire
from partywall.serving.catalog import ServedGenerator
from partywall.serving.context import RequestContext
from partywall.serving.services import Serving
from partywall.serving.tokenizing import PlainText


class TokenizeRequest(PromptFields, ModelRequest):
    prompt: str | None = None
    text_pair: str | None = None
    add_special_tokens: bool = True
    messages: ChatMessages | None = None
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
        for name in () if self.messages else PromptFields.model_fields.keys() - {"add_generation_prompt"}:
            if getattr(self, name):
                raise ValueError(f"{name} goes only with messages")
        return self

    def source(self) -> Conversation | PlainText:
        if self.messages:
            return self.around(self.messages)
        return PlainText(
            text=self.prompt or "", pair=self.text_pair, add_special_tokens=self.add_special_tokens
        )


class DetokenizeRequest(ModelRequest):
    tokens: Ids

    @model_validator(mode="after")
    def _cuts_nothing(self) -> Self:
        if self.truncate_prompt_tokens is not None:
            raise ValueError("truncate_prompt_tokens doesn't apply to this route")
        return self


class TokenizerQuery(Wire):
    model: Label | None = None


async def tokenize(serving: Serving, context: RequestContext, request: TokenizeRequest) -> Response:
    """The tokens that the model would be given."""
    model = serving.catalog.tokenized(context.caller, request.model)
    source, pad = await context.offload(request.source), request.padding == "max_length"
    tokens = await serving.tokenizing.encode(context, model, source, request.cutting, pad=pad)

    def write() -> Response:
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

    return await context.offload(write)


async def detokenize(serving: Serving, context: RequestContext, request: DetokenizeRequest) -> Response:
    """The text of some tokens."""
    model = serving.catalog.tokenized(context.caller, request.model)
    return JSONResponse({"prompt": await serving.tokenizing.decode(context, model, request.tokens)})


async def tokenizer_info(serving: Serving, context: RequestContext, query: TokenizerQuery) -> Response:
    """A model's special tokens and chat template. Unnamed, the only model, or the only one that generates."""
    catalog, caller = serving.catalog, context.caller
    generates = query.model is None and catalog.visible(caller, ["generate"])
    model = catalog.tokenized(caller, query.model, ["generate"] if generates else ())
    template = model.template if isinstance(model, ServedGenerator) else None
    return JSONResponse(
        {
            "tokenizer_class": model.tokenizer.settings.get("tokenizer_class"),
            "model_max_length": model.limit,
            "chat_template": template.source if template else None,
            **model.tokenizer.named_tokens,
        }
    )


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: NotRequired[list[str]]
    token_type_ids: NotRequired[list[int]]
    attention_mask: NotRequired[list[int]]
    offset_mapping: NotRequired[list[list[int]]]


class Detokenized(TypedDict):
    prompt: str


class _NamedTokens(TypedDict, total=False):
    bos_token: str
    eos_token: str
    unk_token: str
    sep_token: str
    pad_token: str
    cls_token: str
    mask_token: str


class TokenizerInfo(_NamedTokens):
    tokenizer_class: str | None
    model_max_length: int
    chat_template: str | None


ENDPOINTS = [
    Endpoint("POST", "/tokenize", tokenize, request=TokenizeRequest, reply=Tokenized),
    Endpoint("POST", "/detokenize", detokenize, request=DetokenizeRequest, reply=Detokenized),
    Endpoint("GET", "/tokenizer_info", tokenizer_info, request=TokenizerQuery, reply=TokenizerInfo),
]
