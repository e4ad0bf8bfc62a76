"""The shape of each route's reply. Handlers write plain dicts, for speed, and tests hold them to these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic can't read the standard one before Python 3.12

from partywall.api.served import Task


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


class _Reply(TypedDict):
    id: str
    model: str


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Usage(InputUsage):
    completion_tokens: int
    prompt_tokens_details: PromptTokensDetails


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class ReplyFunction(TypedDict):
    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ReplyToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatCompletion(_Reply):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallDelta]


class ChatChunkChoice(TypedDict):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class ChatCompletionChunk(_Reply):
    object: Literal["chat.completion.chunk"]
    created: int
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class _Completion(_Reply):
    object: Literal["text_completion"]
    created: int
    choices: list[CompletionChoice]


class Completion(_Completion):
    usage: Usage


class CompletionChunk(_Completion):
    usage: NotRequired[Usage]


class _List(_Reply):
    object: Literal["list"]
    usage: InputUsage


class Embedding(TypedDict):
    """A string is base64 of little-endian float32."""

    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Embeddings(_List):
    data: list[Embedding]


class Pooled(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[float] | list[list[float]] | str


class Poolings(_List):
    data: list[Pooled]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(_List):
    data: list[Classification]


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class Scores(_List):
    data: list[Score]


class RankedText(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(_Reply):
    results: list[Ranked]
    usage: InputUsage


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


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    task: Task
    max_model_len: int


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Health(TypedDict):
    status: Literal["ok"]


REPLIES: dict[str, Any] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/embeddings": Embeddings,
    "/pooling": Poolings,
    "/classify": Classifications,
    **dict.fromkeys(["/score", "/v1/score"], Scores),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], Ranking),
    "/tokenize": Tokenized,
    "/detokenize": Detokenized,
    "/v1/models": Models,
    "/v1/models/{model}": Model,
    **dict.fromkeys(["/livez", "/readyz", "/health"], Health),
    "/openapi.json": dict[str, Any],
}
EVENTS: dict[str, Any] = {"/v1/chat/completions": ChatCompletionChunk, "/v1/completions": CompletionChunk}
