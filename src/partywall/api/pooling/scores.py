"""/score and /rerank"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator
from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.pooling import scoring
from partywall.api.pooling.inputs import named
from partywall.api.pooling.scoring import ScoringRequest, Texts
from partywall.api.responses import JSONResponse
from partywall.api.wire import Wire
from partywall.core.admission import MAX_INPUTS
from partywall.core.errors import InvalidRequest

OneOrMany = str | Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)]

_SPELLINGS = (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2"))


class ScoreRequest(ScoringRequest):
    queries: OneOrMany | None = None
    documents: OneOrMany | None = None
    items: OneOrMany | None = None
    data_1: OneOrMany | None = None
    data_2: OneOrMany | None = None
    text_1: OneOrMany | None = None
    text_2: OneOrMany | None = None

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


class RerankRequest(ScoringRequest):
    inert: ClassVar[Mapping[str, Any]] = {**ScoringRequest.inert, "rank_fields": [["text"]]}

    query: str
    documents: Annotated[list[str | Document], Field(max_length=MAX_INPUTS, fail_fast=True)]
    top_n: NonNegativeInt = 0
    return_documents: bool = True


async def score(call: Call, request: ScoreRequest) -> Response:
    """A score for each document, against one query or against its own."""
    first, second = request.sides
    queries, documents = (_texts(name, getattr(request, name)) for name in (first, second))
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(f"{first} must have one item, or as many as {second}.", param=first)
    scores = await scoring.score(call, request, queries, documents)
    data = [{"index": n, "object": "score", "score": value} for n, value in enumerate(scores.values.tolist())]
    return JSONResponse(scores.inputs.reply("score", object="list", data=data))


async def rerank(call: Call, request: RerankRequest) -> Response:
    """The documents, best first, with the model's own scores."""
    return await _rerank(call, request, unit=False)


async def rerank_v2(call: Call, request: RerankRequest) -> Response:
    """The documents, best first, with scores from 0 to 1."""
    return await _rerank(call, request, unit=True)


async def _rerank(call: Call, request: RerankRequest, *, unit: bool) -> Response:
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    scores = await scoring.score(call, request, _texts("query", request.query), _texts("documents", texts))
    shown = (scores.unit if unit else scores.values).tolist()
    results = []
    for index in np.argsort(-scores.values, kind="stable")[: min(request.top_n, len(texts)) or None].tolist():
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        results.append({"index": index, "relevance_score": shown[index], **document})
    return JSONResponse(scores.inputs.reply("rerank", results=results))


def _texts(field: str, value: str | list[str]) -> Texts:
    return named(field, [value], is_list=False) if isinstance(value, str) else named(field, value)


ENDPOINTS = [
    Endpoint("/score", score, ScoreRequest),
    Endpoint("/v1/score", score, ScoreRequest),
    Endpoint("/rerank", rerank, RerankRequest),
    Endpoint("/v1/rerank", rerank, RerankRequest),
    Endpoint("/v2/rerank", rerank_v2, RerankRequest),
]
