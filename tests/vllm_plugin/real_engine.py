"""Runs the scenarios on vLLM's own scheduler, with no model. Run it with the Python that has vLLM."""

import os
import sys
import tempfile
from collections import deque
from functools import partial
from itertools import count
from types import SimpleNamespace

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from partywall.vllm_plugin import scheduler as plugin
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover
from partywall.vllm_plugin.support import WORKER_EXTENSION
from tests.vllm_plugin.engine import OUTPUT_TOKEN, PAGE, WINDOW, Driver
from tests.vllm_plugin.scenarios import SCENARIOS


class RealEngine(Driver):
    def __init__(self, config, steps_in_flight, settings, pages):
        plugin.time = SimpleNamespace(monotonic=lambda: self.now)
        self.handover = Handover.from_environment()
        self.handover.write(settings)
        config.cache_config.num_gpu_blocks = pages + 1  # vLLM keeps one for padding
        spec = FullAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = KVCacheConfig(pages + 1, [], [KVCacheGroupSpec(["layer"], spec)])
        self.scheduler = plugin.TenantScheduler(config, cache, StructuredOutputManager(config), PAGE)
        self.ledger = self.scheduler.ledger
        self.steps_in_flight = steps_in_flight
        self.in_flight = deque()
        self.jobs = {}
        self.numbers = count()

    @property
    def free_pages(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def configure(self, settings):
        self.handover.write(settings)

    def submit(self, job):
        sampling = SamplingParams(max_tokens=job.max_tokens, skip_reading_prefix_cache=not job.reads_cache)
        name = str(next(self.numbers))
        self.jobs[name] = job
        self.scheduler.add_request(Request(name, list(job.ids), sampling, None, cache_salt=job.salt))
        return job

    def abort(self, job):
        names = [name for name, other in self.jobs.items() if other is job]
        self.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)
        job.done = True

    def step(self):
        self.in_flight.append(self._schedule())
        if len(self.in_flight) == self.steps_in_flight:
            for outputs in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
                for output in outputs.outputs:
                    if output.finished and output.request_id in self.jobs:
                        self.jobs.pop(output.request_id).done = True

    def _schedule(self):
        plan = self.scheduler.schedule()
        assert not plan.preempted_req_ids
        handed_out = [n for ids in plan.scheduled_cached_reqs.new_block_ids if ids for n in ids[0]]
        for new in plan.scheduled_new_reqs:
            handed_out += new.block_ids[0][new.num_computed_tokens // PAGE :]
            if new.req_id in self.jobs:
                self.jobs[new.req_id].cached = new.num_computed_tokens
        assert sorted(handed_out) == sorted(plan.new_block_ids_to_zero or [])
        names = list(plan.num_scheduled_tokens)
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [OUTPUT_TOKEN] for name in names]
        return plan, ModelRunnerOutput(names, {name: n for n, name in enumerate(names)}, sampled)


def main(model):
    config = EngineArgs(
        model=model,
        max_model_len=WINDOW,
        max_num_batched_tokens=10 * PAGE,  # so that long prompts run in chunks
        max_num_seqs=32,
        enforce_eager=True,
        skip_tokenizer_init=True,
        worker_extension_cls=WORKER_EXTENSION,
    ).create_engine_config()
    register_all_kvcache_specs(config)
    for steps_in_flight in (1, 2):  # on a GPU, vLLM plans a step while the last one runs
        config.scheduler_config.async_scheduling = steps_in_flight > 1
        for scenario in SCENARIOS:
            scenario(partial(RealEngine, config, steps_in_flight))
            print("passed", steps_in_flight, scenario.__name__)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ[FOLDER_VARIABLE] = folder
        main(sys.argv[1])
