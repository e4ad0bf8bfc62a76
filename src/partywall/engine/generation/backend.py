"""The embedded backend for chat and completions: it joins the event loop to the engine's thread."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from partywall.checkpoint.hub import Checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Admitted, Backlog, Capacity
from partywall.core.backend import PROMISES, Load
from partywall.core.errors import Forbidden, PartywallError, SetupError
from partywall.core.jobs import Ending, Event, Generation
from partywall.core.partition import Partition
from partywall.core.prefixes import SharedPages, SharedPrefix
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.pool import OPERATOR, Claim, PagePool
from partywall.engine.generation import scheduler
from partywall.engine.generation.choice import Choice
from partywall.engine.generation.guidance import Guidance
from partywall.engine.generation.lane import Emit, GenerationLane
from partywall.engine.kernels.paged import PAGE_TOKENS, KVLayout, KVPages
from partywall.engine.loop import Engine
from partywall.engine.models.decoder import Decoder
from partywall.engine.models.decoder_config import DecoderConfig
from partywall.engine.models.weights import Weights
from partywall.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

DEFAULT_BATCH_TOKENS = 128
DEFAULT_QUEUE = 2048  # sequences
DEFAULT_POOL_TOKENS = 2**18

_WINDOWS_IN_A_POOL = 4  # two at work, and two retained
_SHORTEST_DEFAULT_WINDOW = 2048


class EmbeddedGenerator:
    """A decoder, its page pool and its lane on the engine."""

    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, config: ModelConfig,
        *, capacity: Capacity, vocabulary: Vocabulary, eos_ids: frozenset[int],
        prefixes: Sequence[SharedPrefix],
    ) -> None:  # fmt: skip
        """Checks all that can be checked, and only then loads the weights. `prefixes` size the pool."""
        self.capacity = capacity
        self._engine, self._config, self._vocabulary = engine, config, vocabulary
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < capacity.vocab_size)
        self._backlog = Backlog(config.max_queue or DEFAULT_QUEUE)
        self._guidance = Guidance(vocabulary, capacity.vocab_size, self._eos_ids)

        shape, weights = DecoderConfig.read(checkpoint), Weights(checkpoint)
        layout = KVLayout(
            len(shape.sliding_windows), shape.heads, shape.kv_heads, shape.head_dim, config.kv_cache_dtype
        )
        engine.memory.claim(
            weights.size(int8=config.quantize == "int8"),
            checkpoint.source,
            "free some, choose a smaller model, or set `quantize: int8`",
        )
        pinned = len(SharedPages(prefixes, PAGE_TOKENS))
        if not config.kv_cache_tokens and not config.max_model_len:
            self._shorten_window_to_memory(layout)
        if any(len(prefix.ids) >= self.capacity.max_model_len for prefix in prefixes):
            raise SetupError(f"{config.name}: a shared prefix fills the window: set max_model_len")
        self._pool_tokens = config.kv_cache_tokens or self._default_pool(layout, pinned)
        partition = self._partition(pinned)
        if partition.retained < partition.context:
            log.warning(
                "%s keeps only %d tokens for reuse, less than one window: "
                "raise kv_cache_tokens or lower max_model_len",
                *(config.name, partition.retained * PAGE_TOKENS),
            )
        engine.memory.claim(
            self._pool_tokens * layout.token_bytes,
            f"a KV pool of {self._pool_tokens} tokens",
            "free some, or lower kv_cache_tokens and max_model_len",
        )

        budget = config.max_batch_tokens or DEFAULT_BATCH_TOKENS
        self.kv = KVPages(layout, partition.total)
        self.decoder = Decoder(
            shape, weights, self.kv, engine.team,
            max_rows=budget, max_len=self.capacity.max_model_len, int8=config.quantize == "int8",
        )  # fmt: skip
        pool = PagePool(partition, PAGE_TOKENS, config.eviction, self.kv.zero)
        self.lane = GenerationLane(self.decoder, pool, budget, time.monotonic)

    @property
    def promises(self) -> frozenset[str]:
        return frozenset(PROMISES) - ({"P2"} if self._config.eviction == "pooled" else set())

    @property
    def ready(self) -> bool:
        return self._engine.alive

    async def start(self) -> None:
        self._engine.add(self.lane)

    async def close(self) -> None:
        self._engine.remove(self.lane)

    async def generate(self, admitted: Admitted[Generation]) -> AsyncGenerator[Event, None]:
        job = admitted.job
        with self._backlog.hold(job.scope.tenant.name, job.choices):
            guides = await self._guidance.guides(job.constraint, job.choices) if job.constraint else None
            choices = [
                Choice(job, index, self._vocabulary, self._eos_ids, guides[index] if guides else None)
                for index in range(job.choices)
            ]
            replies, reply = _channel()

            def add() -> None:
                for choice in choices:
                    self.lane.add(choice.sequence, choice, reply)

            self._engine.post(add)
            unfinished = len(choices)
            try:
                while unfinished:
                    event = await replies.get()
                    if isinstance(event, PartywallError):
                        raise event
                    unfinished -= isinstance(event, Ending)
                    yield event
            finally:
                if unfinished:
                    self._engine.post(partial(self.lane.cancel, [choice.sequence for choice in choices]))

    async def set_tenants(self, tenants: Sequence[TenantPolicy]) -> None:
        await self._engine.call(partial(self.lane.pool.set_tenants, tenants))

    async def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        shared = SharedPages(prefixes, PAGE_TOKENS)
        partition = self._partition(len(shared))
        prompts = [prefix.ids[: self.shared_tokens(prefix)] for prefix in prefixes]
        sequences = [scheduler.Sequence(Claim(None, ids, 0), list(ids)) for ids in prompts if ids]
        replies, reply = _channel()

        def begin() -> None:
            self.lane.pool.set_prefixes(shared, partition)
            for sequence in sequences:
                self.lane.add(sequence, None, reply)

        await self._engine.call(begin)
        if any([await replies.get() for _ in sequences]):
            await self.set_prefixes([])  # or requests would wait for pages that never come
            raise SetupError(f"a shared prefix of {self._config.name} could not be computed: see the log")

    def shared_tokens(self, prefix: SharedPrefix) -> int:
        return len(prefix.ids) // PAGE_TOKENS * PAGE_TOKENS

    async def erase(self, tenant: str) -> int:
        def erase() -> int:
            pool = self.lane.pool
            free = len(pool.free)
            self.lane.end(Forbidden("This tenant has been erased."), tenant)
            pool.erase(tenant)
            return (len(pool.free) - free) * PAGE_TOKENS

        return await self._engine.call(erase)

    async def load(self) -> Load:
        return await self._engine.call(self._load)

    def _load(self) -> Load:
        pool = self.lane.pool
        queues = [queue for name, queue in self.lane.scheduler.queues.items() if name != OPERATOR.name]
        return Load(
            running=sum(len(queue.running) for queue in queues),
            waiting=sum(len(queue.waiting) for queue in queues),
            pool=pool.partition.total * PAGE_TOKENS,
            pinned=pool.pinned * PAGE_TOKENS,
            in_use=pool.in_use.total() * PAGE_TOKENS,
            retained={name: pages * PAGE_TOKENS for name, pages in pool.retention.counts().items()},
            allowances={name: pages * PAGE_TOKENS for name, pages in pool.retention.allowances.items()},
        )

    def _shorten_window_to_memory(self, layout: KVLayout) -> None:
        """Many checkpoints state a window of which a default pool would hold one, and so cache nothing."""
        stated = self.capacity.max_model_len
        fits = self._engine.memory.left // 2 // layout.token_bytes // _WINDOWS_IN_A_POOL
        if stated > max(fits, _SHORTEST_DEFAULT_WINDOW):
            window = max(2 ** fits.bit_length() // 2, _SHORTEST_DEFAULT_WINDOW)
            self.capacity = replace(self.capacity, max_model_len=window)
            log.warning(
                "%s serves a window of %d tokens, not its full %d, to fit the memory: "
                "set max_model_len to choose",
                *(self._config.name, window, stated),
            )

    def _default_pool(self, layout: KVLayout, pinned: int) -> int:
        """Up to half of the free memory, and never less than one context."""
        window = self.capacity.max_model_len
        affordable = self._engine.memory.left // 2 // layout.token_bytes
        wanted = max(DEFAULT_POOL_TOKENS, 2 * _WINDOWS_IN_A_POOL * window)
        return max(min(affordable, wanted), window + (pinned + 1) * PAGE_TOKENS)

    def _partition(self, pinned: int) -> Partition:
        return Partition.plan(
            pool_tokens=self._pool_tokens,
            window=self.capacity.max_model_len,
            pinned=pinned,
            page_size=PAGE_TOKENS,
            working_share=self._config.working_share,
        )


def _channel() -> tuple[asyncio.Queue[Any], Emit]:
    """A queue that the engine's thread fills. `max_tokens` bounds it, so no reader stalls a step."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    return queue, lambda event: loop.call_soon_threadsafe(queue.put_nowait, event)
