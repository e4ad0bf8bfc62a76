"""The embedded backend for embeddings and scores: it joins the event loop to the engine's thread."""

import asyncio
from collections.abc import Sequence
from functools import partial

from partywall.checkpoint.hub import Checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Admitted, Backlog, Capacity
from partywall.core.backend import PROMISES, Load
from partywall.core.errors import Forbidden, PartywallError
from partywall.core.jobs import Pooling
from partywall.core.vectors import Floats
from partywall.engine.kernels.formats import FORMATS
from partywall.engine.loop import Engine
from partywall.engine.models.encoder import Encoder
from partywall.engine.models.weights import Weights
from partywall.engine.pooling.lane import PoolingLane, Request
from partywall.engine.pooling.model import PoolingModel
from partywall.engine.pooling.modules import read_pooling_family
from partywall.text.pooling import PoolingSettings
from partywall.text.tokenizer import Tokenizer

DEFAULT_BATCH_TOKENS = 512
DEFAULT_QUEUE = 16384  # inputs


class EmbeddedPooler:
    promises = frozenset(PROMISES)  # there is no cache to share, evict or tax

    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, config: ModelConfig,
        *, capacity: Capacity, settings: PoolingSettings, tokenizer: Tokenizer,
    ) -> None:  # fmt: skip
        self.capacity = capacity
        self._engine = engine
        self._backlog = Backlog(config.max_queue or DEFAULT_QUEUE)

        family = read_pooling_family(checkpoint, settings, capacity.max_model_len)
        weights, weight_format = Weights(checkpoint), FORMATS[config.quantize]
        engine.memory.claim(
            self,
            family.size(weights, weight_format),
            checkpoint.source,
            "free some, or choose a smaller model",
        )
        budget = config.max_batch_tokens or DEFAULT_BATCH_TOKENS
        max_len = max(capacity.max_model_len, settings.late.query_length)
        max_rows = max(budget, max_len)
        engine.memory.claim(
            self,
            max_rows * Encoder.row_bytes(family.shape, weight_format),
            f"a batch of {max_rows} tokens of {config.name}",
            "free some, or lower max_model_len",
        )
        model = PoolingModel(
            family,
            settings,
            weights,
            tokenizer,
            engine.team,
            max_rows=max_rows,
            max_len=max_len,
            weight_format=weight_format,
        )
        self.lane = PoolingLane(model, budget)

    @property
    def ready(self) -> bool:
        return self._engine.alive

    async def start(self) -> None:
        self._engine.add(self.lane)

    async def close(self) -> None:
        await self._engine.remove(self.lane)

    async def pool(self, admitted: Admitted[Pooling]) -> Sequence[Floats]:
        job = admitted.job
        with self._backlog.hold(job.scope.tenant.name, len(job.inputs)):
            replies: asyncio.Queue[list[Floats] | PartywallError] = asyncio.Queue()
            loop = asyncio.get_running_loop()
            request = Request(job, lambda reply: loop.call_soon_threadsafe(replies.put_nowait, reply))
            self._engine.post(partial(self.lane.add, request))
            try:
                reply = await replies.get()
            except asyncio.CancelledError:
                self._engine.post(partial(self.lane.cancel, request))
                raise
        if isinstance(reply, PartywallError):
            raise reply
        return reply

    async def erase(self, tenant: str) -> int:
        await self._engine.call(partial(self.lane.end, Forbidden("This tenant has been erased."), tenant))
        return 0

    async def load(self) -> Load:
        return await self._engine.call(self._load)

    def _load(self) -> Load:
        running = sum(request.planned > 0 for request in self.lane.requests)
        return Load(running=running, waiting=len(self.lane.requests) - running)
