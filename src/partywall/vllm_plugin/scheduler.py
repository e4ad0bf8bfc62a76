"""vLLM's own scheduler, told whose turn it is, and with a ledger consulted at each step of a request."""

import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

from partywall.core.declaration import Signer
from partywall.core.errors import SetupError
from partywall.core.salt import Salt
from partywall.vllm_plugin.claims import Block, BlockClaim
from partywall.vllm_plugin.declarations import Declarations
from partywall.vllm_plugin.ledger import Ledger
from partywall.vllm_plugin.readback import PROBE_ID, ZEROED, Findings
from partywall.vllm_plugin.reduced import ReducedLedger
from partywall.vllm_plugin.settings import Handover, Settings
from partywall.vllm_plugin.support import (
    check_setup,
    check_version,
    group_kinds,
    is_tested,
    reporting_refusals,
)
from partywall.vllm_plugin.turns import Turns

with reporting_refusals():
    import vllm
    from vllm.logger import init_logger
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.request import Request, RequestStatus

    import partywall.vllm_plugin.zeroing  # noqa: F401
    from partywall.vllm_plugin.groups import geometry_of, keeping_every_page
    from partywall.vllm_plugin.rehearsal import rehearse

logger = init_logger("vllm.partywall")  # vLLM prints only the loggers under its own


# AsyncScheduler also works where vLLM schedules synchronously, so CPUs and GPUs run the same class.
class TenantScheduler(AsyncScheduler):  # type: ignore[misc]
    """Gives each request the plug-in's keys in place of vLLM's, and sends the plug-in's own requests."""

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, *args: Any, stage: Handover | None = None, **kwargs: Any
    ) -> None:
        """`stage` stands for the launcher's folder in a rehearsal, which logs nothing."""
        self._handover = stage or Handover.from_environment()
        self._quiet = stage is not None
        self._claims: dict[Request, BlockClaim] = {}
        self._requests: dict[BlockClaim, Request] = {}
        self._arrivals: dict[Request, BlockClaim] = {}  # not yet in a line
        self._offered: set[Request] = set()  # in this step
        self._asked: Request | None = None  # the last of those that vLLM asked about
        self._answers: dict[Request, dict[str, str]] = {}  # what goes with the status, for those who asked
        self._own_request: Request | None = None
        with reporting_refusals():
            check_version(vllm.__version__)
            check_setup(vllm_config)
            if group_kinds(kv_cache_config.kv_cache_groups) == ["window"]:
                kv_cache_config = keeping_every_page(kv_cache_config)
            super().__init__(vllm_config, kv_cache_config, *args, **kwargs)
            if (settings := self._handover.read_if_new()) is None:
                raise SetupError("the plug-in's settings were deleted: start `partywall vllm` again")
            self.ledger = self._open_ledger(settings)
            self._turns = Turns(self.max_num_active_reqs)
            signer = Signer.from_environment(settings.secret_variable)
            self._declarations = Declarations(self.ledger, signer, vllm_config.model_config.get_vocab_size())
            self._allocate_slots = self.kv_cache_manager.allocate_slots
            self.kv_cache_manager.allocate_slots = self._allocate_behind_barrier
            if stage is None and not is_tested(vllm.__version__):
                rehearse(self, args, kwargs)
                logger.warning("partywall: vLLM %s was not tested, but passed a rehearsal", vllm.__version__)
        self._handover.report_engine(os.getpid())
        self._announce()
        self._findings: Findings | None = None
        if isinstance(self.ledger, Ledger):
            self._findings = Findings(self._handover, vllm_config.parallel_config.world_size)
            self._send_own(PROBE_ID, BlockClaim.own([0], [], pages=1))
        self._warm_next()

    def add_request(self, request: Request) -> None:
        self._follow_launcher()
        self._take_question(request)
        claim = BlockClaim(
            Salt.parse(request.cache_salt),
            request.prompt_token_ids,
            request.max_tokens,
            reads_cache=_reads_cache(request),
            arrived=time.monotonic(),
        )
        self.ledger.arrive(claim)
        self._arrivals[request] = claim
        self._add(request, claim)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._warm_next()
        self._line_up()
        self._turns.next_step(is_decoding=not any(request.is_prefill_chunk for request in self.running))
        while victim := self._turns.victim(self.ledger.room):
            self.running.remove(self._requests[victim])
            self._preempt_request(self._requests[victim], time.monotonic())
        self._offer([self._requests[claim] for claim in self._turns.offers(self.ledger.room)])
        return super().schedule(*args, **kwargs)

    def has_requests(self) -> bool:
        """Keeps the engine stepping, with no traffic, until every prefix is warm."""
        return bool(super().has_requests() or not self.ledger.warm)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        logger.warning("partywall does not reset the prefix cache: restart vLLM instead")
        return False

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and isinstance(self.ledger, Ledger):
            # vLLM would count the idle blocks that the ledger holds, which autoscalers take for load.
            stats.kv_cache_usage = min(1.0, self.ledger.in_use / self.ledger.partition.working)
        return stats

    def status(self) -> dict[str, object]:
        """For the gateway. Released gateways read `salt`, `promises` and `page_size`."""
        zeroing = self._findings.summary() if self._findings else "vLLM does not zero every group's blocks"
        return {
            "salt": "pw1",
            "promises": sorted(self.ledger.promises | ({"P4"} if zeroing == ZEROED else set())),
            "page_size": self.block_size,
            "mode": "full" if isinstance(self.ledger, Ledger) else "reduced",
            "zeroing": zeroing,
            **self.ledger.sizes(),
            **self._declarations.status(),
        }

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM asks this of each waiting request in turn, just before it looks for cached blocks."""
        if request not in self._offered:
            return False
        self.ledger.look_up(self._claims[request])
        self._assign_keys(request)
        self._asked = request
        return True

    def _allocate_behind_barrier(
        self, request: Request, num_new_tokens: int, num_new_computed_tokens: int = 0, **kwargs: Any
    ) -> Any:
        """vLLM lists blocks under the request's keys in this call. Only a warm-up may list a shared one."""
        claim, is_starting = self._claims[request], request.status != RequestStatus.RUNNING
        if is_starting and request is not self._asked:
            raise RuntimeError("vLLM started a request without asking the plug-in")
        reached = (request.num_computed_tokens + num_new_computed_tokens) // self.hash_block_size
        if reached < len(claim.shared) and not claim.warms:
            self.ledger.move_barrier(claim, reached)
            self._assign_keys(request)
        blocks = self._allocate_slots(request, num_new_tokens, num_new_computed_tokens, **kwargs)
        if is_starting and blocks is None:
            self._turns.refused(claim)
        elif is_starting:
            self.ledger.start(claim)
            self._turns.started(claim)
        return blocks

    def _free_request_blocks(self, request: Request) -> None:
        """vLLM calls this when a request ends or is paused. In the reduced mode it pauses some by itself."""
        claim = self._claims[request]
        if request.is_finished():
            self._end(request, claim)
        else:
            self.ledger.pause(claim, self._computed(request, claim))
            # vLLM will compute all its tokens again, so a long sequence waits longer before it may insist.
            self._turns.paused(claim, rest=request.num_tokens)
        super()._free_request_blocks(request)

    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        """The second value reaches the client as `kv_transfer_params`, a scheduler's only way to answer."""
        answer = self._answers.pop(request, None)
        return False, None if answer is None else {"partywall": self.status() | answer}

    def _open_ledger(self, settings: Settings) -> Ledger | ReducedLedger:
        pool, window = self.kv_cache_manager.block_pool, self.max_model_len
        if group_kinds(self.kv_cache_config.kv_cache_groups) != ["full"]:
            return ReducedLedger(pool, settings, geometry_of(self), window=window)
        pages = pool.get_num_free_blocks()
        return Ledger(pool, settings, pages=pages, page_size=self.block_size, window=window)

    def _add(self, request: Request, claim: BlockClaim) -> None:
        self._claims[request], self._requests[claim] = claim, request
        super().add_request(request)

    def _line_up(self) -> None:
        """A request joins its tenant's line once its grammar is compiled, so that it holds up no other."""
        for request in list(self._arrivals):
            if super()._handle_blocked_waiting_request(request):
                self._turns.add(self._arrivals.pop(request))

    def _offer(self, requests: list[Request]) -> None:
        """They go to the head of vLLM's queue, which it serves in order for as long as its budget lasts."""
        self._offered, self._asked = set(requests), None
        if requests:
            self.waiting.remove_requests(requests)
            for request in reversed(requests):
                self.waiting.prepend_request(request)

    def _end(self, request: Request, claim: BlockClaim) -> None:
        del self._claims[request], self._requests[claim]
        self._arrivals.pop(request, None)
        if isinstance(self.ledger, Ledger) and self.ledger.owes_pages(claim):
            # Its client hung up during a pause. Without that pause, its next request would hit these tokens.
            claim.replays = True
            self._turns.wake(claim)
            self._add(_own_request(_name("replay"), request.all_token_ids[:-1]), claim)
            return
        self.ledger.end(claim, self._computed(request, claim), time.monotonic())
        self._turns.remove(claim)
        if request is self._own_request:
            self._own_request = None
            self._log_outcome(request)

    def _computed(self, request: Request, claim: BlockClaim) -> list[tuple[bytes, Block]]:
        """The blocks that the ledger may keep, each with its key."""
        if isinstance(self.ledger, Ledger):
            (blocks,) = self.kv_cache_manager.coordinator.get_blocks(request.request_id)
            pages = zip(request.block_hashes, blocks, strict=False)
            return [(key, block) for key, block in pages if block.block_hash is not None]
        if not claim.warms or not request.is_finished():
            return []
        # Only vLLM knows which blocks of each group it needs to resume, so it is asked for a hit.
        hit, tokens, _ = self.kv_cache_manager.get_computed_blocks(request)
        if tokens != len(claim.shared) * self.hash_block_size:
            return []
        return [(claim.shared[-1], block) for group in hit.blocks for block in group if not block.is_null]

    def _assign_keys(self, request: Request) -> None:
        """Replace vLLM's keys for the request, now and as it grows."""
        claim, key_size = self._claims[request], self.hash_block_size
        request._block_hasher = lambda it: claim.next_keys(it.block_hashes, it.all_token_ids, key_size)
        request.block_hashes.clear()
        request.update_block_hashes()

    def _warm_next(self) -> None:
        if self._own_request is None and not self.ledger.warm and (claim := self.ledger.warming()):
            self._send_own(_name("warm"), claim)

    def _send_own(self, name: str, claim: BlockClaim) -> None:
        self._own_request = _own_request(name, claim.prompt)
        self._add(self._own_request, claim)
        self._turns.add(claim)

    def _take_question(self, request: Request) -> None:
        """Its answer leaves when the request ends, and so when every prefix is warm."""
        arguments = request.sampling_params.extra_args or {}
        if arguments.get("partywall") == "status":
            self._answers[request] = {}
        elif arguments.get("partywall") == "declare":
            request.sampling_params.extra_args = None  # or workers would get the text, and log it in a crash
            try:
                self._declarations.take(arguments)
                self._announce()
                self._answers[request] = {}
            except SetupError as error:
                logger.warning("partywall refused a declaration of shared prefixes: %s", error)
                self._answers[request] = {"refusal": str(error)}

    def _follow_launcher(self) -> None:
        if self._declarations.follows_launcher and (settings := self._handover.read_if_new()):
            try:
                self.ledger.set_prefixes(settings.prefixes)
                self._announce()
            except SetupError as error:
                logger.error("partywall keeps its old shared prefixes: %s", error)

    def _announce(self) -> None:
        if self._quiet:
            return
        for number, prefix in enumerate(self.ledger.prefixes, start=1):
            shared = len(prefix.ids) // self.block_size * self.block_size
            logger.info("partywall: prefix %d shares %d of its %d tokens", number, shared, len(prefix.ids))
        logger.info("partywall: %s", self.ledger.describe())

    def _log_outcome(self, own_request: Request) -> None:
        if self._quiet:
            return
        if self._findings and own_request.request_id == PROBE_ID:
            if (zeroing := self._findings.summary()) == ZEROED:
                logger.info("partywall: a page was filled, reused and read back as zeros, so P4 holds")
            else:
                logger.warning("partywall: P4 is not confirmed: %s", zeroing)
        elif "P6" not in self.ledger.promises:
            logger.warning("partywall: vLLM keeps no state for a page of a prefix, so P6 does not hold")


def _name(purpose: str) -> str:
    return f"partywall-{purpose}-{secrets.token_hex(8)}"


def _own_request(name: str, ids: Sequence[int]) -> Request:
    """vLLM's front end drops the output of a request that it doesn't know."""
    return Request(name, list(ids), SamplingParams(max_tokens=1, temperature=0.0), None)


def _reads_cache(request: Request) -> bool:
    if hasattr(request, "prefix_cache_hit_limit"):  # since 0.34
        return request.prefix_cache_hit_limit is None
    return not request.skip_reading_prefix_cache
