"""The routes that the audit knows, and how a request to each is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from partywall.audit.replies import Json
from partywall.core.errors import SetupError

DESCRIPTION_WORDS = 120  # even of the longest words, under the 1,024 characters that some providers allow
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}

Carrier = Literal["text", "tools", "schema"]


@dataclass(frozen=True)
class Prompt:
    text: str
    prefix: Sequence[str] = ()  # words that come before the text, for a cache to keep
    carrier: Carrier = "text"  # the part of the request that holds the prefix
    documents: Sequence[str] = ("a document",)  # for score and rerank

    @property
    def message(self) -> str:
        return " ".join([*self.prefix, self.text]) if self.carrier == "text" else self.text

    @property
    def descriptions(self) -> list[str]:
        starts = range(0, len(self.prefix), DESCRIPTION_WORDS)
        return [" ".join(self.prefix[start : start + DESCRIPTION_WORDS]) for start in starts]

    def tools(self, schema_field: str) -> list[Json]:
        """The names are in sorted order, so a server that sorts them keeps the prefix in order."""
        return [
            {"name": f"tool_{index:02}", "description": text, schema_field: _object({})}
            for index, text in enumerate(self.descriptions)
        ]

    @property
    def schema(self) -> Json:
        fields = enumerate(self.descriptions)
        return _object(
            {f"field_{index:02}": {"type": "string", "description": text} for index, text in fields}
        )


def _object(properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _chat(prompt: Prompt) -> Json:
    body: Json = {"messages": [{"role": "user", "content": prompt.message}], "temperature": 0}
    if prompt.carrier == "tools":
        body["tools"] = [{"type": "function", "function": tool} for tool in prompt.tools("parameters")]
    if prompt.carrier == "schema":
        named = {"name": "reply", "schema": prompt.schema, "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body


def _responses(prompt: Prompt) -> Json:
    body: Json = {"input": prompt.message, "temperature": 0, "store": False}
    if prompt.carrier == "tools":
        body["tools"] = [{"type": "function", **tool, "strict": False} for tool in prompt.tools("parameters")]
    if prompt.carrier == "schema":
        named = {"name": "reply", "schema": prompt.schema, "strict": True}
        body["text"] = {"format": {"type": "json_schema", **named}}
    return body


def _messages(prompt: Prompt) -> Json:
    """Anthropic caches only up to a breakpoint, so one stands where the prefix ends."""
    blocks: list[Json] = [{"type": "text", "text": prompt.text}]
    body: Json = {"messages": [{"role": "user", "content": blocks}]}
    if prompt.carrier == "tools":
        *others, last = prompt.tools("input_schema")
        body["tools"] = [*others, last | BREAKPOINT]
    if prompt.carrier == "schema":
        body["output_config"] = {"format": {"type": "json_schema", "schema": prompt.schema}}
    if prompt.prefix:
        # A schema takes no breakpoint, and some templates put tools after the system text.
        lead = " ".join(prompt.prefix) if prompt.carrier == "text" else "Read this."
        blocks.insert(0, {"type": "text", "text": lead, **BREAKPOINT})
    return body


def _completions(prompt: Prompt) -> Json:
    return {"prompt": prompt.message, "temperature": 0}


def _vectors(prompt: Prompt) -> Json:
    return {"input": prompt.message}


def _score(prompt: Prompt) -> Json:
    return {"text_1": prompt.message, "text_2": list(prompt.documents)}


def _rerank(prompt: Prompt) -> Json:
    return {"query": prompt.message, "documents": list(prompt.documents)}


def _openai_caller(user: str, request_id: str | None) -> Json:
    return {"user": user, "request_id": request_id}


def _anthropic_caller(user: str, request_id: str | None) -> Json:
    return {"metadata": {"user_id": user}}


@dataclass(frozen=True)
class Route:
    name: str
    paths: Sequence[str]  # where there are several spellings, the first that answers is used
    body: Callable[[Prompt], Json]
    limit_field: str | None = None  # bounds the reply, on a route that generates
    shortest_reply: int = 1  # the lowest limit that every server takes
    takes_definitions: bool = False  # tools and a response schema
    caller: Callable[[str, str | None], Json] = _openai_caller
    anthropic_headers: bool = False
    # The fields that ask for each of these, where the route has any.
    logprobs: Json = field(default_factory=dict)
    streamed_usage: Json = field(default_factory=dict)
    echo: Json = field(default_factory=dict)


_INCLUDE_USAGE = {"stream_options": {"include_usage": True}}

ROUTES = (
    Route(
        "chat",
        ["/v1/chat/completions"],
        _chat,
        limit_field="max_tokens",
        takes_definitions=True,
        logprobs={"logprobs": True},
        streamed_usage=_INCLUDE_USAGE,
    ),
    Route(
        "completions",
        ["/v1/completions"],
        _completions,
        limit_field="max_tokens",
        logprobs={"logprobs": 1},
        streamed_usage=_INCLUDE_USAGE,
    ),
    Route(
        "responses",
        ["/v1/responses"],
        _responses,
        limit_field="max_output_tokens",
        shortest_reply=16,
        takes_definitions=True,
        logprobs={"include": ["message.output_text.logprobs"]},
    ),
    Route(
        "messages",
        ["/v1/messages"],
        _messages,
        limit_field="max_tokens",
        takes_definitions=True,
        caller=_anthropic_caller,
        anthropic_headers=True,
    ),
    Route("embeddings", ["/v1/embeddings"], _vectors),
    Route("pooling", ["/pooling"], _vectors),
    Route("classify", ["/classify"], _vectors),
    Route("score", ["/v1/score", "/score"], _score),
    Route("rerank", ["/v1/rerank", "/rerank", "/v2/rerank"], _rerank, echo={"return_documents": True}),
)


def choose_routes(asked: Sequence[str]) -> list[Route]:
    """The routes with these names or paths, or all of them if none is given."""
    known = {spelling: route for route in ROUTES for spelling in (route.name, *route.paths)}
    for spelling in asked:
        if spelling not in known:
            names = ", ".join(route.name for route in ROUTES)
            raise SetupError(f"--route {spelling!r} is unknown; give one of {names}, or its path")
    return [route for route in ROUTES if not asked or any(known[spelling] is route for spelling in asked)]
