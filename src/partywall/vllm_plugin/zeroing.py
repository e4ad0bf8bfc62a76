"""Importing this makes vLLM zero each block that it hands out, and a worker answer the probe of that.

vLLM zeroes blocks for Mamba models, and has no setting for it. Both the scheduler and the workers must know:
a GPU worker that doesn't skips the blocks that it is told to zero.
"""

from functools import partial
from typing import Any

from partywall.vllm_plugin.readback import PROBE_ID, run_probe
from partywall.vllm_plugin.settings import Handover
from partywall.vllm_plugin.support import reporting_refusals

with reporting_refusals():
    from vllm.platforms import current_platform
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    _execute_model = WorkerWrapperBase.execute_model


def _execute_first(wrapper: Any, plan: Any) -> Any:
    """The probe is the first request of all. So this steps aside then, and no client can pose as it."""
    if not plan.scheduled_new_reqs:
        return _execute_model(wrapper, plan)
    WorkerWrapperBase.execute_model = _execute_model
    request = plan.scheduled_new_reqs[0]
    if request.req_id != PROBE_ID:
        return _execute_model(wrapper, plan)
    step = partial(_execute_model, wrapper, plan)
    report = partial(Handover.from_environment().report_zeroing, wrapper.global_rank)
    with current_platform.inference_mode():  # a tensor that was made in it can't be filled outside it
        return run_probe(wrapper.worker, request.block_ids[0][0], step, report)


# Since 0.34 vLLM assigns it, hence the setter.
KVCacheConfig.needs_kv_cache_zeroing = property(lambda _: True, lambda _, value: None)
WorkerWrapperBase.execute_model = _execute_first


class Zeroing:
    """Naming this as the worker extension makes each worker import the module before it has a cache."""
