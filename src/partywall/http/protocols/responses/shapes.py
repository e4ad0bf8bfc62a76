"""The shapes of the Responses routes' replies, for the OpenAPI document."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from partywall.http.protocols.common.logprobs import TokenLogprob
from partywall.http.transport.errors import ErrorDetail


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: NotRequired[list[Any]]
    logprobs: NotRequired[list[TokenLogprob]]


class _OutputItem(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputPart]


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    summary: list[OutputPart]
    content: NotRequired[list[OutputPart]]
    encrypted_content: NotRequired[str]


class _OutputCall(_OutputItem):
    call_id: str
    name: str
    namespace: NotRequired[str]


class OutputFunctionCall(_OutputCall):
    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(_OutputCall):
    type: Literal["custom_tool_call"]
    input: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseObject(TypedDict):
    """`store` says whether it was kept. The members after `usage` repeat the request."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None
    output: list[OutputItem]
    store: bool
    usage: ResponseUsage | None

    instructions: str | None
    previous_response_id: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    truncation: Literal["auto", "disabled"]
    max_output_tokens: int | None
    max_tool_calls: None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    metadata: dict[str, Any]
    user: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None
    background: Literal[False]
    service_tier: Literal["default"]


class _EventMembers(TypedDict, total=False):
    response: ResponseObject
    output_index: int
    item: OutputItem
    item_id: str
    content_index: int
    summary_index: int
    part: OutputPart
    delta: str
    text: str
    arguments: str
    input: str
    logprobs: list[TokenLogprob]
    error: ErrorDetail
    code: str
    message: str
    param: str | None


class ResponseEvent(_EventMembers):
    """Its type says which other members it has."""

    type: str
    sequence_number: int


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
