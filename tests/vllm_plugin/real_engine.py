"""Runs the scenarios on vLLM's own scheduler, with no model. Run it with the Python that has vLLM."""

import os
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from partywall.vllm_plugin import scheduler as plugin
from partywall.vllm_plugin.dryrun import DryRun
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover, Settings
from partywall.vllm_plugin.support import WORKER_EXTENSION
from tests.vllm_plugin.all_scenarios import RUNS
from tests.vllm_plugin.engine import PAGE, SEATS, WINDOW, Driver

HEADS = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
STATE = {"shapes": ((1,),), "dtypes": (torch.float32,)}


def group_of_specs(kind, name, size):
    """Up to vLLM 0.34."""
    spec = {
        "full": partial(specs.FullAttentionSpec, **HEADS),
        "mla": partial(specs.MLAAttentionSpec, **HEADS),
        "window": partial(specs.SlidingWindowSpec, **HEADS, sliding_window=2 * PAGE),
        "state": partial(specs.MambaSpec, **STATE, **state_mode(specs.MambaSpec.__dataclass_fields__)),
    }[kind]
    return specs.KVCacheGroupSpec([name], spec(block_size=size))


def state_mode(fields):
    return {"mamba_cache_mode": "align"} if "mamba_cache_mode" in fields else {"enable_prefix_caching": True}


def group_of_managers(kind, name, size):
    spec, manager = {
        "full": (partial(specs.AttentionSpec, **HEADS), managers.FullAttentionManager.config()),
        "mla": (partial(specs.MLAAttentionSpec, **HEADS), managers.FullAttentionManager.config()),
        "window": (
            partial(specs.AttentionSpec, **HEADS),
            managers.SlidingWindowManager.config(sliding_window=2 * PAGE),
        ),
        "state": (
            partial(specs.MambaSpec, **STATE),
            managers.MambaManager.config(enable_prefix_caching=True),
        ),
    }[kind]
    return specs.KVCacheGroup({name: spec(block_size=size)}, manager, size)


def build_scheduler(config, layout, settings, blocks):
    kinds, key_size = layout
    Handover.from_environment().write(settings)
    config.cache_config.num_gpu_blocks = blocks + 1  # vLLM keeps one for padding
    if hasattr(config.cache_config, "mamba_cache_mode"):
        config.cache_config.mamba_cache_mode = "align" if "state" in kinds else "none"
    group = group_of_managers if hasattr(specs, "KVCacheGroup") else group_of_specs
    groups = [group(kind, f"layer {n}", PAGE) for n, kind in enumerate(kinds)]
    retention = config.cache_config.prefix_cache_retention_interval
    cache = specs.KVCacheConfig(blocks + 1, [], groups, prefix_cache_retention_interval=retention)
    return plugin.TenantScheduler(config, cache, StructuredOutputManager(config), PAGE, key_size)


class RealEngine(Driver):
    def __init__(self, config, layout, steps_in_flight, settings, pages):
        plugin.time = SimpleNamespace(monotonic=lambda: self.now)
        self.scheduler = build_scheduler(config, layout, settings, pages)
        self.ledger = self.scheduler.ledger
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.dry_run = DryRun(self.scheduler, steps_in_flight)
        self.outcomes = {}
        self._watch_listings()

    @property
    def free_pages(self):
        return self.pool.get_num_free_blocks()

    @property
    def pauses(self):
        return self.dry_run.preempted

    def declare(self, prefixes):
        """As the launcher does."""
        Handover.from_environment().write(Settings(tuple(prefixes)))

    def ask(self, **arguments):
        """As a gateway does."""
        outcome = self.dry_run.submit(None, [0], max_tokens=1, extra_args=arguments)
        self.finish(outcome)
        return outcome.answer["partywall"]

    def submit(self, job):
        sampling = {"max_tokens": job.max_tokens, "skip_reading_prefix_cache": not job.reads_cache}
        self.outcomes[job] = self.dry_run.submit(job.salt, job.ids, **sampling)
        return job

    def abort(self, job):
        if outcome := self.outcomes.pop(job, None):
            self.scheduler.finish_requests([outcome.name], RequestStatus.FINISHED_ABORTED)
        job.done = True

    def step(self):
        self.dry_run.step()
        if self.scheduler.status()["mode"] == "full":
            assert (self.dry_run.unzeroed, self.dry_run.wrongly_zeroed) == (0, 0)
        for job, outcome in list(self.outcomes.items()):
            job.cached, job.done = outcome.cached, outcome.done
            if job.done:
                del self.outcomes[job]

    def unlist_pinned_pages(self):
        self.pool.evict_blocks({block.block_id for block in self.pool.blocks if block.ref_cnt})

    def _watch_listings(self):
        """In every scenario, no request but a warm-up may list a block under a shared key."""
        index, listed = self.pool.cached_block_hash_to_block, []
        insert = index.insert
        index.insert = lambda key, block: (listed.append(key[:32]), insert(key, block))

        def watched(method):
            def call(request, *args, **kwargs):
                listed.clear()
                result = method(request, *args, **kwargs)
                if not request.request_id.startswith("partywall-warm-"):
                    assert not any(key in self.ledger._shared for key in listed)
                return result

            return call

        def allocate_slots(request, *args, allocate=self.scheduler._allocate_slots, **kwargs):
            blocks = allocate(request, *args, **kwargs)
            assert blocks is not None or self.scheduler.status()["mode"] == "reduced", (
                "vLLM ran out of blocks"
            )
            return blocks

        self.scheduler._allocate_slots = allocate_slots
        manager = self.scheduler.kv_cache_manager
        manager.allocate_slots = watched(manager.allocate_slots)
        manager.cache_blocks = watched(manager.cache_blocks)


def engine_config(model):
    arguments = EngineArgs(
        model=model,
        max_model_len=WINDOW,
        max_num_batched_tokens=10 * PAGE,  # so that long prompts run in chunks
        max_num_seqs=SEATS,
        block_size=PAGE,
        enforce_eager=True,
        skip_tokenizer_init=True,
        worker_extension_cls=WORKER_EXTENSION,
    )
    # Since 0.34 a CPU config insists on a Triton that has a CPU backend. A scheduler runs no kernel.
    with patch("vllm.triton_utils.HAS_TRITON", True) if vllm.__version_tuple__ >= (0, 34) else nullcontext():
        config = arguments.create_engine_config()
    if hasattr(managers, "register_all_kvcache_specs"):
        managers.register_all_kvcache_specs(config)
    return config


def main(model, part_of_name=""):
    config = engine_config(model)
    for name, layout, scenario in RUNS:
        for steps_in_flight in (1, 2):  # on a GPU, vLLM plans a step while the last one runs
            if part_of_name in scenario.__name__:
                config.scheduler_config.async_scheduling = steps_in_flight > 1
                print("running", name, steps_in_flight, scenario.__name__)
                scenario(partial(RealEngine, config, layout, steps_in_flight))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ[FOLDER_VARIABLE] = folder
        main(*sys.argv[1:])
