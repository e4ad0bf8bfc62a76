"""Embeds, classifies and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from partywall.core.errors import InvalidRequest
from partywall.core.vectors import Floats, unit_length
from partywall.serving.batch import Batch, BatchSettings
from partywall.serving.catalog import Catalog, HostedEmbedder
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.relaying import relay_embedding
from partywall.serving.scoring import NamedTexts, Scores, compare, cross_encode, sigmoid
from partywall.text.pooling import PoolingSettings, PoolingTask, Role

EMBEDDERS: Sequence[PoolingTask] = ("embed", "late_interaction")
CLASSIFIERS: Sequence[PoolingTask] = ("classify", "score")
SCORERS: Sequence[PoolingTask] = ("score", "late_interaction", "embed")

NamedInputs = Sequence[tuple[str, str | Sequence[int]]]
"""Each text or list of ids, after the name that an error gives it."""

ValueT = TypeVar("ValueT")


@dataclass(frozen=True, slots=True)
class PoolingResult(Generic[ValueT]):
    model: str
    prompt_tokens: int
    value: ValueT


@dataclass(frozen=True, slots=True)
class Classification:
    label: str
    logits: Floats
    probabilities: NDArray[Any]


class PoolingService:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate

    async def embed(
        self,
        context: RequestContext,
        inputs: NamedInputs,
        settings: BatchSettings,
        *,
        task: Literal["embed", "token_embed"] | None = "embed",
        role: Role | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> PoolingResult[Sequence[Floats]]:
        """A vector for each input, or for each of its tokens. With no `task`, whichever the model is for.

        `normalize` gives vectors of length 1. If the model's own have that length, False can't undo it.
        """
        if role and settings.prompt_name is not None:
            raise InvalidRequest("Send either input_type or prompt_name.", param="prompt_name")
        tasks: Sequence[PoolingTask] = ["embed"] if task == "embed" else EMBEDDERS
        found = self._catalog.find(context.caller, settings.model, tasks)
        if isinstance(found, HostedEmbedder) and task != "token_embed":
            if role:
                context.fields.refuse("input_type", "input_type is not supported on a provider's model.")
            if settings.prompt_name is not None:
                context.fields.refuse("prompt_name", "prompt_name is not supported on a provider's model.")
            relayed, usage = await relay_embedding(self._gate, context, found, inputs, settings, dimensions)
            if normalize:
                relayed = await context.offload(lambda: [unit_length(each) for each in relayed])
            return PoolingResult(found.name, usage.prompt_tokens, relayed)
        batch = self._batch(context, settings, tasks)
        model = batch.model
        task = task or ("embed" if model.task == "embed" else "token_embed")
        if task == "token_embed" and model.config.upstream:
            raise InvalidRequest("This model's engine gives no vectors for single tokens.", param="task")
        width = _shorter_width(dimensions, model.pooling, task)
        await context.offload(lambda: _gather(batch, inputs, role))
        vectors = await batch.run(task)
        is_unit = model.pooling.modules[-1].kind == "Normalize"
        if is_unit and normalize is False:
            context.fields.ignore("normalize")
        if width:
            vectors = [each[:width] for each in vectors]
        if (is_unit and width) or (normalize and not is_unit):
            vectors = await context.offload(lambda: [unit_length(each) for each in vectors])
        return PoolingResult(model.name, batch.billed, vectors)

    async def classify(
        self, context: RequestContext, inputs: NamedInputs, settings: BatchSettings
    ) -> PoolingResult[list[Classification]]:
        batch = self._batch(context, settings, CLASSIFIERS)
        await context.offload(lambda: _gather(batch, inputs, None))
        pooling = batch.model.pooling
        classes = [
            Classification(pooling.labels[int(logits.argmax())], logits, _probabilities(logits, pooling))
            for logits in await batch.run("classify")
        ]
        return PoolingResult(batch.model.name, batch.billed, classes)

    async def score(
        self,
        context: RequestContext,
        queries: NamedTexts,
        documents: NamedTexts,
        settings: BatchSettings,
        *,
        limits: tuple[int, int] = (0, 0),
    ) -> PoolingResult[Scores]:
        """There is one query, or one for each document. `limits` are the tokens to keep of each; 0 is all."""
        batch = self._batch(context, settings, SCORERS)
        method = cross_encode if batch.model.task == "score" else compare
        scores = await method(batch, queries, documents, limits)
        return PoolingResult(batch.model.name, batch.billed, scores)

    def _batch(self, context: RequestContext, settings: BatchSettings, tasks: Sequence[PoolingTask]) -> Batch:
        return Batch(
            self._gate, context, self._catalog.pooler(context.caller, settings.model, tasks), settings
        )


def _gather(batch: Batch, inputs: NamedInputs, role: Role | None) -> None:
    for item, source in inputs:
        if isinstance(source, str):
            batch.add_text(item, source, role=role)
        else:
            batch.add_ids(item, source, role=role)


def _shorter_width(dimensions: int | None, settings: PoolingSettings, task: str) -> int | None:
    if dimensions is None or (task == "embed" and dimensions == settings.width):
        return None
    widths = settings.matryoshka if task == "embed" else ()
    if not widths:
        raise InvalidRequest(
            "dimensions is only for the embeddings of a Matryoshka model, whose vectors can be shortened.",
            param="dimensions",
        )
    if dimensions not in widths:
        allowed = f"one of {sorted(widths)}" if len(widths) < max(widths) else f"at most {settings.width}"
        raise InvalidRequest(f"dimensions must be {allowed}.", param="dimensions")
    return dimensions


def _probabilities(logits: Floats, settings: PoolingSettings) -> NDArray[Any]:
    if settings.probabilities == "softmax":
        weights: NDArray[np.float64] = np.exp(logits.astype(np.float64) - logits.max())
        return weights / float(weights.sum())
    return sigmoid(logits) if settings.probabilities == "sigmoid" else logits
