"""Scores documents against queries, in the way of whichever kind of model is asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.core.errors import InvalidRequest
from partywall.core.vectors import Floats
from partywall.serving.batch import Batch

MAX_REPEATED_CHARACTERS = 2**22
"""A cross-encoder reads its query again with each document, so a small request could be much work."""

NamedTexts = Sequence[tuple[str, str]]
"""Each text, after the name that an error gives it."""


@dataclass(frozen=True, slots=True)
class Scores:
    raw: NDArray[np.float64]  # before any activation
    values: NDArray[np.float64]  # on the model's own scale
    unit: NDArray[np.float64]  # from 0 to 1


async def cross_encode(
    batch: Batch, queries: NamedTexts, documents: NamedTexts, limits: tuple[int, int]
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

    def gather() -> None:
        for (_, query), (item, document) in zip(queries, documents, strict=True):
            batch.add_text(item, query, document, limits=limits)

    await batch.context.offload(gather, long=len(documents) > 1)  # the query is read again with each
    logits = np.concatenate(await batch.run("classify")).astype(np.float64)
    unit = sigmoid(logits)
    return Scores(raw=logits, values=unit if batch.model.pooling.sigmoid_scores else logits, unit=unit)


async def compare(
    batch: Batch, queries: NamedTexts, documents: NamedTexts, limits: tuple[int, int]
) -> Scores:
    """For a model that encodes each text alone."""
    places: list[tuple[int, int]] = []  # of each document's query, and of itself, among the inputs

    def gather() -> None:
        for index, document in enumerate(documents):
            if index < len(queries):
                query_place = len(batch.inputs)
                batch.add_text(*queries[index], role="query", limits=(limits[0], 0))
            places.append((query_place, len(batch.inputs)))
            batch.add_text(*document, role="document", limits=(limits[1], 0))

    await batch.context.offload(gather)
    if batch.model.task == "embed":
        vectors = await batch.run("embed")
        cosines = np.array([_cosine(vectors[query], vectors[document]) for query, document in places])
        return Scores(raw=cosines, values=cosines, unit=_from_cosines(cosines))
    results = await batch.run("maxsim")
    sums = np.array([results[document][0] for _, document in places], np.float64)
    terms = [max(batch.inputs[query].billed, batch.model.pooling.late.query_length) for query, _ in places]
    return Scores(raw=sums, values=sums, unit=_from_cosines(sums / terms))


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    result: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return result


def _cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-24))


def _from_cosines(cosines: NDArray[Any]) -> NDArray[np.float64]:
    unit: NDArray[np.float64] = np.clip((1 + cosines) / 2, 0, 1)  # rounding can pass 1
    return unit
