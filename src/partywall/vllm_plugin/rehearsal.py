"""Checks a vLLM release that was never tested, by what its scheduler does with the plug-in in it.

A second scheduler gets the replica's config, a small pool and no model, and plays a few scenes.
"""

import secrets
import tempfile
from copy import copy
from pathlib import Path
from typing import Any

import vllm

from partywall.core.prefixes import SharedPrefix
from partywall.core.salt import Demand, Salt
from partywall.vllm_plugin.dryrun import OUTPUT_TOKEN, DryRun, Outcome
from partywall.vllm_plugin.groups import geometry_of
from partywall.vllm_plugin.settings import Handover, Settings
from partywall.vllm_plugin.support import differs
from partywall.vllm_plugin.turns import TURN

_WINDOW_PAGES = 8
_POOL_PAGES = 42  # 2 pinned, 20 for work, and 10 for each of two tenants
_MOST_STEPS = 10_000


def rehearse(scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises a SetupError that names the first difference. `args` and `kwargs` are those that vLLM gave."""
    page = scheduler.block_size
    config, cache = copy(scheduler.vllm_config), copy(scheduler.kv_cache_config)
    config.model_config, config.cache_config = copy(config.model_config), copy(config.cache_config)
    config.model_config.max_model_len = _WINDOW_PAGES * page
    cache.num_blocks = _POOL_PAGES * geometry_of(scheduler).page_blocks + 1  # vLLM keeps one for padding
    config.cache_config.num_gpu_blocks = cache.num_blocks
    prefix = _text(2 * page)
    with tempfile.TemporaryDirectory(prefix="partywall-rehearsal-") as folder:
        stage = Handover(Path(folder))
        stage.write(Settings((SharedPrefix(tuple(prefix)),)))
        understudy = type(scheduler)(config, cache, *args, stage=stage, **kwargs)
        _Scenes(DryRun(understudy, config.max_concurrent_batches), prefix).play()


class _Scenes:
    def __init__(self, run: DryRun, prefix: list[int]) -> None:
        self._run = run
        self._prefix = prefix
        self._page: int = run.scheduler.block_size
        self._first, self._second = _salt(), _salt()

    def play(self) -> None:
        asked = self._run.submit(None, [0], max_tokens=1, extra_args={"partywall": "status"})
        self._finish(asked)
        _expect("partywall" in asked.answer, "the status probe gets no answer")
        status = asked.answer["partywall"]
        shared = len(self._prefix) if "P6" in status["promises"] else 0
        prompt = self._prefix + _text(2 * self._page + 2)

        self._check_barrier(prompt, shared)
        self._flood()
        _expect(self._hit(_salt(), prompt) == shared, "a flood evicts a shared prefix")
        if status["mode"] == "full":
            self._check_ledger(prompt)

    def _check_barrier(self, prompt: list[int], shared: int) -> None:
        first = self._hit(self._first, prompt)
        _expect(first == shared, "a first request does not hit just the shared prefix")
        _expect(self._hit(self._first, prompt) > shared, "a scope misses its own prompt")
        for other in (self._second, None, None):
            _expect(self._hit(other, prompt) == shared, "one scope hits another's prompt")
        uncached = self._hit(self._second, prompt, skip_reading_prefix_cache=True)
        _expect(uncached == 0, "a request that must skip the cache reads it")

    def _flood(self) -> None:
        prompts = [_text(6 * self._page + 2) for _ in range(_POOL_PAGES)]
        self._finish(*[self._run.submit(self._second, prompt, max_tokens=3) for prompt in prompts])

    def _check_ledger(self, prompt: list[int]) -> None:
        whole_pages = len(prompt) - len(prompt) % self._page
        _expect(self._hit(self._first, prompt) == whole_pages, "a flood evicts another tenant's pages")
        self._finish(self._run.submit(self._first, prompt, max_tokens=self._page))
        next_turn = prompt + [OUTPUT_TOKEN] * self._page
        _expect(self._hit(self._first, next_turn) > whole_pages, "a scope misses its own answer")
        _expect(self._hit(self._second, next_turn) == len(self._prefix), "one scope hits another's answer")
        _expect(not self._run.preempted, "it preempts a request that has room")
        self._check_pause()
        _expect(not self._run.unzeroed, "it hands out a block without having it zeroed")
        _expect(not self._run.wrongly_zeroed, "it has a block zeroed that is in use")
        scheduler = self._run.scheduler
        sizes = scheduler.ledger.sizes()
        free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * self._page
        _expect(free + sizes["pinned"] + sizes["retained"] == sizes["pool"], "it holds blocks of its own")

    def _check_pause(self) -> None:
        """Two tenants fill the working area, and a third sends a prompt that is as long as they may get."""
        most = _WINDOW_PAGES * self._page
        long = [self._run.submit(salt, [1], max_tokens=most - 1) for salt in (self._first, self._second)]
        self._hit(_salt(), _text(most - 1))
        _expect(most < 2 * TURN or not any(each.done for each in long), "it pauses no request for another")
        self._finish(*long)

    def _hit(self, salt: str | None, ids: list[int], **sampling: Any) -> int:
        outcome = self._run.submit(salt, ids, max_tokens=1, **sampling)
        self._finish(outcome)
        return outcome.cached or 0

    def _finish(self, *outcomes: Outcome) -> None:
        for _ in range(_MOST_STEPS):
            if all(outcome.done for outcome in outcomes):
                return
            self._run.step()
        raise differs(vllm.__version__, "a request never ends")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise differs(vllm.__version__, otherwise)


def _text(length: int) -> list[int]:
    return list(secrets.token_bytes(length))


def _salt() -> str:
    """Of one of two tenants with equal shares."""
    return Salt(secrets.token_bytes(12), secrets.token_bytes(32), None, None, Demand(0, 2), 3600).encode()
