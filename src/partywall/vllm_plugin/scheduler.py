"""vLLM's own scheduler, with the ledger consulted as a request arrives, starts and ends."""

import secrets
import time
from typing import Any

import vllm
from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request

import partywall.vllm_plugin.zeroing  # noqa: F401
from partywall.core.errors import SetupError
from partywall.core.salt import Salt
from partywall.vllm_plugin.ledger import BlockClaim, Ledger
from partywall.vllm_plugin.settings import Handover
from partywall.vllm_plugin.support import check_setup, check_version

logger = init_logger("vllm.partywall")  # vLLM prints only the loggers under its own


# AsyncScheduler also works where vLLM schedules synchronously, so CPUs and GPUs run the same class.
class TenantScheduler(AsyncScheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        self._handover = Handover.from_environment()
        self._claims: dict[Request, BlockClaim] = {}
        self._warmer: Request | None = None
        try:
            check_version(vllm.__version__)
            check_setup(vllm_config, [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups])
            super().__init__(vllm_config, kv_cache_config, *args, **kwargs)
            settings = self._handover.read_if_new()
            if settings is None:
                raise SetupError("the plug-in's settings were deleted: start `partywall vllm` again")
            pool = self.kv_cache_manager.block_pool
            self.ledger = Ledger(
                pool,
                settings,
                pages=pool.get_num_free_blocks(),
                page_size=self.block_size,
                window=self.max_model_len,
            )
        except SetupError as error:
            self._handover.refuse(error)
            raise
        self._announce()
        self._warm_next()

    def add_request(self, request: Request) -> None:
        self._follow_settings()
        if salt := Salt.parse(request.cache_salt):
            self.ledger.learn(salt)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._warm_next()
        self.ledger.next_round()
        return super().schedule(*args, **kwargs)

    def has_requests(self) -> bool:
        """Keeps the engine stepping, with no traffic, until every prefix is warm."""
        return bool(super().has_requests() or not self.ledger.warm)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        logger.warning("partywall does not reset the prefix cache: restart vLLM instead")
        return False

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            # vLLM would count the idle blocks that the ledger holds, which autoscalers take for load.
            stats.kv_cache_usage = min(1.0, self.ledger.in_use / self.ledger.partition.working)
        return stats

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM asks this of each waiting request in turn, just before it looks for cached blocks."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        if request not in self._claims:
            claim = self.ledger.claim(
                Salt.parse(request.cache_salt),
                request.prompt_token_ids,
                request.max_tokens,
                reads_cache=not request.skip_reading_prefix_cache,
            )
            self._assign(request, claim)
        return self.ledger.start(self._claims[request], time.monotonic())

    def _free_request_blocks(self, request: Request) -> None:
        if claim := self._claims.pop(request, None):
            (blocks,) = self.kv_cache_manager.coordinator.get_blocks(request.request_id)
            pages = zip(request.block_hashes, blocks, strict=False)
            computed = [(key, block) for key, block in pages if block.block_hash is not None]
            self.ledger.end(claim, computed, time.monotonic())
        if request is self._warmer:
            self._warmer = None
        super()._free_request_blocks(request)

    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        """The second value reaches the client as `kv_transfer_params`, a scheduler's only way to answer."""
        asked = (request.sampling_params.extra_args or {}).get("partywall") == "status"
        return False, {"partywall": self.ledger.status()} if asked else None

    def _assign(self, request: Request, claim: BlockClaim) -> None:
        """Replace vLLM's keys for the request, now and as it grows."""
        page_size = self.block_size
        self._claims[request] = claim
        request._block_hasher = lambda it: claim.next_keys(it.block_hashes, it.all_token_ids, page_size)
        request.block_hashes.clear()
        request.update_block_hashes()

    def _warm_next(self) -> None:
        if self._warmer is None and not self.ledger.warm and (warming := self.ledger.warming()):
            ids, claim = warming
            # vLLM's front end drops the output of a request that it doesn't know.
            sampling = SamplingParams(max_tokens=1, temperature=0.0)
            self._warmer = Request(f"partywall-warm-{secrets.token_hex(8)}", ids, sampling, None)
            self._assign(self._warmer, claim)
            super().add_request(self._warmer)

    def _follow_settings(self) -> None:
        settings = self._handover.read_if_new()
        if settings is None:
            return
        try:
            self.ledger.configure(settings)
        except SetupError as error:
            logger.error("partywall keeps its old shared prefixes: %s", error)
            return
        self._announce()
        # A request that has not run yet gets its barrier again, from the new prefixes.
        for request in self.waiting:
            if request is not self._warmer and (claim := self._claims.pop(request, None)):
                self.ledger.end(claim, [], time.monotonic())

    def _announce(self) -> None:
        size, parts = self.block_size, self.ledger.partition
        for number, prefix in enumerate(self.ledger.settings.prefixes, start=1):
            shared = len(prefix.ids) // size * size
            logger.info("partywall: prefix %d shares %d of its %d tokens", number, shared, len(prefix.ids))
        sizes = (pages * size for pages in (parts.pinned, parts.working, parts.retained))
        logger.info("partywall: the pool has %d tokens pinned, %d for work and %d for allowances", *sizes)
