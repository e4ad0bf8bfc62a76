"""Scores documents against queries, in the way of whichever kind of model is asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from partywall.api.endpoint import Call
from partywall.api.pooling.inputs import Floats, Inputs, PoolingRequest, sigmoid
from partywall.api.served import ServedModel
from partywall.core.errors import InvalidRequest

MAX_REPEATED_CHARACTERS = 2**22
"""A cross-encoder reads its query again with each document, so a small request could be much work."""

Texts = Sequence[tuple[str, str]]
"""Each text, after its name."""


class ScoringRequest(PoolingRequest):
    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0
    use_activation: bool = True


@dataclass(frozen=True, slots=True)
class Scores:
    inputs: Inputs
    values: NDArray[np.float64]  # on the model's own scale
    unit: NDArray[np.float64]  # the same order, from 0 to 1


async def score(call: Call, request: ScoringRequest, queries: Texts, documents: Texts) -> Scores:
    """There is one query, or one for each document."""
    model = call.catalog.find(call.exchange.caller, request.model, ["score", "late_interaction", "embed"])
    inputs = Inputs(call, model, request)
    if model.task == "score":
        return await _cross_encode(call, model, request, inputs, queries, documents)

    places: list[tuple[int, int]] = []  # of each document's query, and of itself, among the inputs

    def gather() -> None:
        for index, document in enumerate(documents):
            if index < len(queries):
                query_place = len(inputs.tokens)
                inputs.add_text(*queries[index], role="query", limits=(request.max_tokens_per_query, 0))
            places.append((query_place, len(inputs.tokens)))
            inputs.add_text(*document, role="document", limits=(request.max_tokens_per_doc, 0))

    await call.exchange.offload(gather)
    if model.task == "embed":
        vectors = await inputs.run("embed")
        cosines = np.array([_cosine(vectors[query], vectors[document]) for query, document in places])
        return Scores(inputs, cosines, _from_cosines(cosines))
    results = await inputs.run("maxsim")
    sums = np.array([results[document][0] for _, document in places], np.float64)
    terms = [max(inputs.tokens[query].billed, model.pooling.late.query_length) for query, _ in places]
    return Scores(inputs, sums, _from_cosines(sums / terms))


async def _cross_encode(
    call: Call, model: ServedModel, request: ScoringRequest, inputs: Inputs, queries: Texts, documents: Texts
) -> Scores:
    if len(queries) < len(documents):
        name, query = queries[0]
        if len(query) * len(documents) > MAX_REPEATED_CHARACTERS:
            raise InvalidRequest(
                f"The characters of {name} times the number of documents must be at most "
                f"{MAX_REPEATED_CHARACTERS}. Shorten it, or send fewer documents.",
                param=name,
            )
        queries = [(name, query)] * len(documents)
    limits = request.max_tokens_per_query, request.max_tokens_per_doc

    def gather() -> None:
        for (_, query), (item, document) in zip(queries, documents, strict=True):
            inputs.add_text(item, query, document, limits=limits)

    await call.exchange.offload(gather, long=len(documents) > 1)  # the query is read again with each
    logits = np.concatenate(await inputs.run("classify")).astype(np.float64)
    unit = sigmoid(logits)
    return Scores(inputs, unit if request.use_activation and model.pooling.sigmoid_scores else logits, unit)


def _cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-24))


def _from_cosines(cosines: NDArray[Any]) -> NDArray[np.float64]:
    unit: NDArray[np.float64] = np.clip((1 + cosines) / 2, 0, 1)  # rounding can pass 1
    return unit
