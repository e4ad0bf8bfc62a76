"""The embedded backend for chat and completions: it joins the event loop to the engine's thread."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from partywall.checkpoint.hub import Checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Admitted, Backlog, Capacity
from partywall.core.backend import PROMISES, Load
from partywall.core.errors import Forbidden, PartywallError, SetupError
from partywall.core.jobs import Ending, Event, Generation
from partywall.core.prefixes import PUBLIC_ROOT, SharedPages, SharedPrefix, page_keys
from partywall.core.scope import TenantPolicy
from partywall.engine.cache.files import PageFiles
from partywall.engine.cache.folder import DiskFolder
from partywall.engine.cache.lease import OPERATOR, Claim, Visit
from partywall.engine.cache.pool import PagePool
from partywall.engine.cache.sealing import PageSealer
from partywall.engine.generation import working_area
from partywall.engine.generation.choice import Choice
from partywall.engine.generation.guidance import Guidance
from partywall.engine.generation.lane import Emit, GenerationLane
from partywall.engine.generation.sizing import exact_window, plan_pool, window_that_fits
from partywall.engine.generation.spilling import Spilling
from partywall.engine.kernels.formats import FORMATS
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages
from partywall.engine.loop import Engine
from partywall.engine.models.decoder import build_decoder, kv_layout
from partywall.engine.models.families import read_family
from partywall.engine.models.fingerprint import fingerprint
from partywall.engine.models.weights import Weights
from partywall.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

DEFAULT_BATCH_TOKENS = 128
DEFAULT_QUEUE = 2048  # sequences


class EmbeddedGenerator:
    """A decoder, its page pool and its lane on the engine."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        config: ModelConfig,
        *,
        capacity: Capacity,
        vocabulary: Vocabulary,
        eos_ids: frozenset[int],
        prefixes: Sequence[SharedPrefix],
        folder: DiskFolder | None,
    ) -> None:
        """Checks all that can be checked, and only then loads the weights. `prefixes` size the pool."""
        self._engine, self._config, self._vocabulary = engine, config, vocabulary
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < capacity.vocab_size)
        self._backlog = Backlog(config.max_queue or DEFAULT_QUEUE)
        self._guidance = Guidance(vocabulary, capacity.vocab_size, self._eos_ids)

        family = read_family(checkpoint, needs_logits=True)
        weights = Weights(checkpoint, hashed=folder is not None)
        layout = kv_layout(family.shape, config.kv_cache_dtype, is_quantized=config.quantize is not None)
        weight_format = FORMATS[config.quantize]
        engine.memory.claim(
            self,
            family.size(weights, weight_format),
            checkpoint.source,
            "free some, choose a smaller model, or set `quantize` to fewer bits",
        )
        window = window_that_fits(
            config, exact_window(config, family, capacity.max_model_len), layout, engine.memory
        )
        self.capacity = replace(capacity, max_model_len=window)
        self._check_lengths(prefixes)
        pinned = max(len(SharedPages(prefixes, PAGE_TOKENS)), (config.pinned_tokens or 0) // PAGE_TOKENS)
        partition = plan_pool(config, layout, engine.memory, window=window, pinned=pinned)
        tokens = partition.total * PAGE_TOKENS
        engine.memory.claim(
            self,
            tokens * layout.token_bytes,
            f"a KV pool of {tokens} tokens",
            "free some, or lower kv_cache_tokens and max_model_len",
        )

        budget = config.max_batch_tokens or DEFAULT_BATCH_TOKENS
        self.kv = KVPages(layout, partition.total)
        self.decoder = build_decoder(
            family,
            weights,
            self.kv,
            engine.team,
            max_rows=budget,
            max_len=window,
            weight_format=weight_format,
        )
        self.spilling: Spilling | None = None
        if folder:
            sealer = PageSealer(fingerprint(weights.digest, family.identity(window), layout, config.quantize))
            self.spilling = Spilling(engine, PageFiles(folder, config.name, self.kv, sealer, engine.post))
        disk = self.spilling.tier if self.spilling else None
        self.pool = PagePool(partition, PAGE_TOKENS, config.eviction, self.kv.zero, disk)
        self.lane = GenerationLane(self.decoder, self.pool, budget, time.monotonic)

    @property
    def promises(self) -> frozenset[str]:
        given_up = {"P2"} if self._config.eviction == "pooled" else set()
        return frozenset(PROMISES) - given_up - (self.spilling.broken_promises if self.spilling else set())

    @property
    def ready(self) -> bool:
        return self._engine.alive

    async def start(self) -> None:
        if self.spilling:
            self.spilling.start()
        self._engine.add(self.lane)

    async def close(self) -> None:
        await self._engine.remove(self.lane)
        if self.spilling:
            await self._engine.call(lambda: self.pool.allowances.spill_all(time.monotonic()))
            await self.spilling.close()

    async def generate(self, admitted: Admitted[Generation]) -> AsyncGenerator[Event, None]:
        job, visit, arrived = admitted.job, Visit(), time.monotonic()
        with self._backlog.hold(job.scope.tenant.name, job.choices):
            guides = await self._guidance.guides(job.constraint, job.choices) if job.constraint else None
            if self.spilling:
                await self.spilling.scanned(job.scope.tenant.name)
            choices = [
                Choice(job, index, visit, self._vocabulary, self._eos_ids, guides[index] if guides else None)
                for index in range(job.choices)
            ]
            replies, reply = _channel()

            def add() -> None:
                for choice in choices:
                    self.lane.add(choice.sequence, choice, reply, arrived)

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
        await self._engine.call(lambda: self.pool.allowances.set_tenants(tenants, time.monotonic()))

    async def set_prefixes(self, prefixes: Sequence[SharedPrefix]) -> None:
        self._check_lengths(prefixes)
        fitted = list(self._within_room(prefixes))
        channels = [_channel() for _ in fitted]

        def begin() -> None:
            self.pool.set_prefixes(SharedPages(fitted, PAGE_TOKENS))
            for prefix, (_, reply) in zip(fitted, channels, strict=True):
                # One that is warm must not wait for room, or an erasure would wait with it.
                if all(
                    key in self.pool.pages.index for key in page_keys(PUBLIC_ROOT, prefix.ids, PAGE_TOKENS)
                ):
                    reply(None)
                else:
                    sequence = working_area.Sequence(Claim(None, prefix.ids, 0))
                    self.lane.add(sequence, None, reply, time.monotonic())

        await self._engine.call(begin)
        warm = [
            prefix for prefix, (replies, _) in zip(fitted, channels, strict=True) if not await replies.get()
        ]
        if len(warm) < len(fitted):
            await self.set_prefixes(warm)  # or requests would wait for pages that never come
            raise SetupError(f"a shared prefix of {self._config.name} could not be computed: see the log")

    def shared_tokens(self, prefix: SharedPrefix) -> int:
        return len(self.pool.shared.match(prefix.ids, prefix.audience or ())) * PAGE_TOKENS

    async def erase(self, tenant: str) -> int:
        def erase() -> int:
            pages = self.pool.pages
            free = len(pages.free)
            self.pool.allowances.forget(tenant)
            self.lane.end(Forbidden("This tenant has been erased."), tenant)
            return (len(pages.free) - free) * PAGE_TOKENS

        return await self._engine.call(erase)

    @property
    def has_disk(self) -> bool:
        return self.spilling is not None

    async def erase_disk(self, tenant: str) -> bool:
        return self.spilling is None or await self.spilling.destroy(tenant)

    async def fit_disk(self) -> int:
        return await self.spilling.fit() if self.spilling else 0

    def give_up_disk(self) -> None:
        if self.spilling:
            self.spilling.give_up()

    async def load(self) -> Load:
        return await self._engine.call(self._load)

    def _load(self) -> Load:
        pool, area = self.pool, self.lane.scheduler.area
        queues = [queue for name, queue in area.queues.items() if name != OPERATOR.name]
        return Load(
            running=sum(len(queue.running) for queue in queues),
            waiting=sum(len(queue.waiting) for queue in queues),
            pauses=area.pauses,
            pool=pool.partition.total * PAGE_TOKENS,
            pinned=len(pool.pages.pinned) * PAGE_TOKENS,
            in_use=pool.pages.total_in_use * PAGE_TOKENS,
            retained={name: pages * PAGE_TOKENS for name, pages in pool.retention.counts().items()},
            allowances={name: pages * PAGE_TOKENS for name, pages in pool.retention.allowances.items()},
            disk=self.spilling.load() if self.spilling else None,
        )

    def _check_lengths(self, prefixes: Sequence[SharedPrefix]) -> None:
        if any(len(prefix.ids) >= self.capacity.max_model_len for prefix in prefixes):
            raise SetupError(f"{self._config.name}: a shared prefix fills the window: set max_model_len")

    def _within_room(self, prefixes: Sequence[SharedPrefix]) -> Iterator[SharedPrefix]:
        """The whole pages of each that fit. A template's date can make one outgrow the room that it had."""
        pinned: set[bytes] = set()
        for prefix in prefixes:
            length = 0
            for key in page_keys(PUBLIC_ROOT, prefix.ids, PAGE_TOKENS):
                if key not in pinned and len(pinned) == self.pool.partition.pinned:
                    log.warning("%s shares only part of a prefix: raise pinned_tokens", self._config.name)
                    break
                pinned.add(key)
                length += PAGE_TOKENS
            yield replace(prefix, ids=prefix.ids[:length])


def _channel() -> tuple[asyncio.Queue[Any], Emit]:
    """A queue that the engine's thread fills. `max_tokens` bounds it, so no reader stalls a step."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    return queue, lambda event: loop.call_soon_threadsafe(queue.put_nowait, event)
