"""What the pooling routes share: from a request's texts and ids to one job, and the envelope of a reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from partywall.api.endpoint import Call
from partywall.api.served import ServedModel
from partywall.api.shares import NUMBER_BYTES, TOKEN_BYTES
from partywall.api.wire import ModelRequest
from partywall.core.admission import MAX_TOKEN_VECTORS
from partywall.core.errors import ContextLengthExceeded, InvalidRequest, UpstreamFault
from partywall.core.jobs import Pooling, PoolingOutput
from partywall.core.tokens import Tokens
from partywall.core.truncation import fit
from partywall.text.pooling import Role

Floats = NDArray[np.float32]

_COLBERT_WIDTH = 128


class PoolingRequest(ModelRequest):
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"


class Inputs:
    """Gathers a request's inputs, each fitted to the model, and runs them as one job."""

    def __init__(self, call: Call, model: ServedModel, request: PoolingRequest) -> None:
        self._call, self._model, self._request = call, model, request
        self.tokens: list[Tokens] = []
        self._queries: set[int] = set()
        self._cut = self._billed = 0

    def add_text(
        self, item: str, text: str, pair: str | None = None,
        *, role: Role | None = None, limits: tuple[int, int] = (0, 0),
    ) -> None:  # fmt: skip
        try:
            tokens = self._model.roles.encode(text, pair, role=role)
        except ContextLengthExceeded as error:
            error.param = item
            raise
        self._add(item, tokens, role, limits, None if pair is None else "its query")

    def add_ids(self, item: str, ids: Sequence[int], *, role: Role | None = None) -> None:
        start_id, vocab_size = self._model.roles.start_id, self._model.backend.capacity.vocab_size
        if start_id not in (None, ids[0]) or min(ids) < 0 or max(ids) >= vocab_size:
            start = "" if start_id is None else f" and start with {start_id}"
            raise InvalidRequest(
                f"{item} is not in this model's token ids, which are from 0 to {vocab_size - 1}{start}. "
                "Send text instead. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
                param=item,
            )
        self._add(item, self._model.roles.from_ids(ids, role), role, (0, 0))

    async def run(self, task: PoolingOutput) -> Sequence[Floats]:
        exchange, model, narrowing = self._call.exchange, self._model, self._request.narrowing
        exchange.report_cut(self._cut)
        if task in ("embed", "token_embed"):
            vectors = len(self.tokens) if task == "embed" else min(self._billed, MAX_TOKEN_VECTORS)
            exchange.memory.add(vectors * (model.pooling.width or _COLBERT_WIDTH) * NUMBER_BYTES)
        scope = exchange.caller.scope(model.identity, narrowing)
        job = Pooling(scope, tuple(self.tokens), task, frozenset(self._queries))
        results = await self._call.gate.pool(exchange, model, job, narrowing)
        width = {"embed": model.pooling.width, "classify": len(model.pooling.labels)}.get(task)
        if width and len(results[0]) != width:
            raise UpstreamFault("The model's engine sent results of another size than its checkpoint's.")
        return results

    def reply(self, prefix: str, **members: Any) -> dict[str, Any]:
        return {
            "id": f"{prefix}-{self._call.exchange.id}",
            "model": self._model.name,
            **members,
            "usage": {"prompt_tokens": self._billed, "total_tokens": self._billed},
        }

    def _add(
        self,
        item: str,
        tokens: Tokens,
        role: Role | None,
        limits: tuple[int, int],
        partner: str | None = None,
    ) -> None:
        model = self._model
        fitting = model.fitting(self._request, pad=self._request.padding == "max_length", part_limits=limits)
        fitted = fit(tokens, fitting, model.limit, item=item, partner=partner)
        self._call.exchange.memory.add(len(fitted.tokens) * TOKEN_BYTES)
        if role == "query" and model.task == "late_interaction":
            self._queries.add(len(self.tokens))
        # No model reads offsets, and they would be most of a waiting job's memory.
        self.tokens.append(replace(fitted.tokens, offsets=((0, 0),) * len(fitted.tokens)))
        self._cut += fitted.cut
        self._billed += fitted.tokens.billed


def named(field: str, items: Sequence[Any], *, is_list: bool = True) -> list[tuple[str, Any]]:
    """Each item, after the name that an error gives it. None may be empty."""
    names = [f"{field}[{index}]" for index in range(len(items))] if is_list else [field]
    for name, item in zip(names, items, strict=True) if items else [(field, items)]:
        if not item:
            raise InvalidRequest(f"{name} is empty.", param=name)
    return list(zip(names, items, strict=True))


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    result: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return result
