"""Scores and rankings, as vLLM, Cohere, Jina and text-embeddings-inference give them."""

from typing import Annotated, Literal, NotRequired, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator
from starlette.responses import Response
from typing_extensions import TypedDict

from partywall.core.admission import MAX_INPUTS
from partywall.core.errors import InvalidRequest
from partywall.http.protocols.common.pooling import (
    ListReply,
    PoolingReply,
    PoolingRequest,
    TruncatesAsTei,
    envelope,
    named,
)
from partywall.http.transport.endpoint import Endpoint
from partywall.http.transport.json_response import JSONResponse
from partywall.http.transport.wire import Wire
from partywall.serving.context import RequestContext
from partywall.serving.pooling import SCORERS, PoolingResult
from partywall.serving.scoring import Scores
from partywall.serving.services import Serving

Texts = Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)]

_SPELLINGS = (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2"))


class ScoringRequest(PoolingRequest):
    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0
    use_activation: bool = True

    def own_scale(self, scores: Scores) -> NDArray[np.float64]:
        return scores.values if self.use_activation else scores.raw


class ScoreRequest(ScoringRequest):
    queries: str | Texts | None = None
    documents: str | Texts | None = None
    items: str | Texts | None = None
    data_1: str | Texts | None = None
    data_2: str | Texts | None = None
    text_1: str | Texts | None = None
    text_2: str | Texts | None = None

    @property
    def sides(self) -> tuple[str, ...]:
        """The names of the fields that hold text, the queries' first."""
        names = dict.fromkeys(name for pair in _SPELLINGS for name in pair)
        return tuple(name for name in names if getattr(self, name) is not None)

    @model_validator(mode="after")
    def _has_one_spelling(self) -> Self:
        if self.sides not in _SPELLINGS:
            raise ValueError(f"Send one of these pairs of fields: {', '.join(map(' and '.join, _SPELLINGS))}")
        return self


class Document(Wire):
    text: str


class RerankRequest(ScoringRequest, TruncatesAsTei):
    inert = {"rank_fields": [["text"]]}

    query: str
    documents: Annotated[list[str | Document], Field(max_length=MAX_INPUTS, fail_fast=True)] | None = None
    top_n: NonNegativeInt = 0
    return_documents: bool = True

    # The fields of text-embeddings-inference. With `texts`, the reply has its form too.
    texts: Texts | None = None
    raw_scores: bool = False
    return_text: bool = False

    @model_validator(mode="after")
    def _has_one_spelling(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("Send either documents or texts")
        if self.texts is None and (self.raw_scores or self.return_text):
            raise ValueError("raw_scores and return_text go only with texts")
        return self


async def score(serving: Serving, context: RequestContext, request: ScoreRequest) -> Response:
    """A score for each document, against one query or against its own."""
    first, second = request.sides
    result = await _score(
        serving, context, request, (first, getattr(request, first)), (second, getattr(request, second))
    )
    values = request.own_scale(result.value).tolist()
    data = [{"index": index, "object": "score", "score": value} for index, value in enumerate(values)]
    return JSONResponse(envelope(context, result, "score", object="list", data=data))


async def rerank(serving: Serving, context: RequestContext, request: RerankRequest) -> Response:
    """The documents, best first, with the model's own scores."""
    return await _rerank(serving, context, request, unit=False)


async def rerank_v2(serving: Serving, context: RequestContext, request: RerankRequest) -> Response:
    """The documents, best first, with scores from 0 to 1."""
    return await _rerank(serving, context, request, unit=True)


async def _rerank(
    serving: Serving, context: RequestContext, request: RerankRequest, *, unit: bool
) -> Response:
    field = "documents" if request.texts is None else "texts"
    texts = request.texts or [
        each if isinstance(each, str) else each.text for each in request.documents or ()
    ]
    if request.texts is not None and request.model is None:  # that API has no such field
        rerankers = serving.catalog.visible(context.caller, ["score"])
        request = request.model_copy(update={"model": rerankers[0].name if len(rerankers) == 1 else None})
    result = await _score(serving, context, request, ("query", request.query), (field, texts))
    scores, own = result.value, request.own_scale(result.value)
    order = np.argsort(-own, kind="stable")[: min(request.top_n, len(texts)) or None].tolist()
    if request.texts is not None:
        shown = (scores.raw if request.raw_scores or not request.use_activation else scores.unit).tolist()
        return JSONResponse(
            [
                {"index": n, "score": shown[n], **({"text": texts[n]} if request.return_text else {})}
                for n in order
            ]
        )
    shown = (scores.unit if unit else own).tolist()
    results = []
    for index in order:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        results.append({"index": index, "relevance_score": shown[index], **document})
    return JSONResponse(envelope(context, result, "rerank", results=results))


async def _score(
    serving: Serving,
    context: RequestContext,
    request: ScoringRequest,
    queries: tuple[str, str | list[str]],
    documents: tuple[str, str | list[str]],
) -> PoolingResult[Scores]:
    """Each side is a field's name and its value. A search may well find an empty document."""
    first = named(*queries, is_list=isinstance(queries[1], list))
    second = named(*documents, is_list=isinstance(documents[1], list), may_be_empty=True)
    if len(first) not in (1, len(second)):
        raise InvalidRequest(
            f"{queries[0]} must have one item, or as many as {documents[0]}.", param=queries[0]
        )
    limits = request.max_tokens_per_query, request.max_tokens_per_doc
    return await serving.pooling.score(context, first, second, request.settings, limits=limits)


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(ListReply):
    data: list[Score]


class RankedText(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(PoolingReply):
    results: list[Ranked]


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


ENDPOINTS = [
    *(
        Endpoint("POST", path, score, request=ScoreRequest, reply=ScoreList, tasks=SCORERS, operation="score")
        for path in ("/score", "/v1/score")
    ),
    *(
        Endpoint(
            "POST",
            path,
            handler,
            request=RerankRequest,
            reply=Ranking | list[Rank],
            tasks=SCORERS,
            operation="rerank",
        )
        for path, handler in (("/rerank", rerank), ("/v1/rerank", rerank), ("/v2/rerank", rerank_v2))
    ),
]
