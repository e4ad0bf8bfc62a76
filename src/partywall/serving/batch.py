"""From a request's texts and ids to one pooling job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from partywall.core.admission import MAX_TOKEN_VECTORS
from partywall.core.errors import ContextLengthExceeded, InvalidRequest, UpstreamFault
from partywall.core.jobs import Pooling, PoolingOutput
from partywall.core.scope import Narrowing
from partywall.core.tokens import Tokens
from partywall.core.truncation import Truncation, fit
from partywall.core.vectors import Floats
from partywall.serving.catalog import ServedPooler
from partywall.serving.context import RequestContext
from partywall.serving.gate import Gate
from partywall.serving.quota import NUMBER_BYTES, TOKEN_BYTES
from partywall.text.pooling import Role

_COLBERT_WIDTH = 128


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchSettings:
    model: str | None = None  # None is the only one that can do the task
    narrowing: Narrowing = Narrowing()
    truncation: Truncation = Truncation()
    pad: bool = False
    prompt_name: str | None = None  # for all but documents that are scored against a query


class Batch:
    """Gathers a request's inputs, each fitted to the model, and runs them as one job.

    An error names an input by its `item`, such as "input[3]".
    """

    def __init__(
        self, gate: Gate, context: RequestContext, model: ServedPooler, settings: BatchSettings
    ) -> None:
        self.model = model
        self.context = context
        self.inputs: list[Tokens] = []
        self.billed = 0
        self._gate = gate
        self._settings = settings
        self._queries: set[int] = set()

    def add_text(
        self,
        item: str,
        text: str,
        pair: str | None = None,
        *,
        role: Role | None = None,
        limits: tuple[int, int] = (0, 0),
    ) -> None:
        prompt_name = None if role == "document" else self._settings.prompt_name
        try:
            tokens = self.model.roles.encode(text, pair, role=role, prompt_name=prompt_name)
        except ContextLengthExceeded as error:
            error.param = item
            raise
        self._add(item, tokens, role, limits, None if pair is None else "its query")

    def add_ids(self, item: str, ids: Sequence[int], *, role: Role | None = None) -> None:
        roles, vocab_size = self.model.roles, self.model.backend.capacity.vocab_size
        tokens = roles.from_ids(ids, role, self._settings.prompt_name)
        # Another tokenizer's ids are often in range, so only the frame gives them away.
        frame, is_framed = "", True
        if roles.start_id is not None:
            frame, is_framed = f" and start with {roles.start_id}", tokens.ids[0] == roles.start_id
        elif roles.end_id is not None:
            frame, is_framed = f" and end with {roles.end_id}", tokens.ids[-1] == roles.end_id
        if not is_framed or min(ids) < 0 or max(ids) >= vocab_size:
            raise InvalidRequest(
                f"{item} is not in this model's token ids, which are from 0 to {vocab_size - 1}{frame}. "
                "Send text instead. With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
                param=item,
            )
        self._add(item, tokens, role, (0, 0))

    async def run(self, task: PoolingOutput) -> Sequence[Floats]:
        context, model, narrowing = self.context, self.model, self._settings.narrowing
        if task in ("embed", "token_embed"):
            vectors = len(self.inputs) if task == "embed" else min(self.billed, MAX_TOKEN_VECTORS)
            context.memory.add(vectors * (model.pooling.width or _COLBERT_WIDTH) * NUMBER_BYTES)
        scope = context.caller.scope(model.identity, narrowing)
        job = Pooling(scope, tuple(self.inputs), task, frozenset(self._queries))
        results = await self._gate.pool(context, model, job, narrowing)
        width = {"embed": model.pooling.width, "classify": len(model.pooling.labels)}.get(task)
        if width and len(results[0]) != width:
            raise UpstreamFault("The model's engine sent results of another size than its checkpoint's.")
        return results

    def _add(
        self,
        item: str,
        tokens: Tokens,
        role: Role | None,
        limits: tuple[int, int],
        partner: str | None = None,
    ) -> None:
        model, settings = self.model, self._settings
        fitting = model.fitting(settings.truncation, pad=settings.pad, part_limits=limits)
        fitted = fit(tokens, fitting, model.limit, item=item, partner=partner)
        self.context.memory.add(len(fitted.tokens) * TOKEN_BYTES)
        if role == "query" and model.task == "late_interaction":
            self._queries.add(len(self.inputs))
        # No model reads offsets, and they would be most of a waiting job's memory.
        self.inputs.append(replace(fitted.tokens, offsets=((0, 0),) * len(fitted.tokens)))
        self.context.cut_tokens += fitted.cut
        self.billed += fitted.tokens.billed
