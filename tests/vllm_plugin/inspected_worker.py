"""Workers that watch the zeroing, skip it, or fail."""

import json
import os
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class ForgetfulWorker(CPUWorker):
    """Ignores the blocks that it is told to zero, as a worker from outside vLLM's tree may."""

    def execute_model(self, plan):
        plan.new_block_ids_to_zero = None
        return super().execute_model(plan)


class CrashingWorker(CPUWorker):
    """Fails in the first step, as a GPU that has no memory left would."""

    def execute_model(self, plan):
        raise RuntimeError("out of memory")


class InspectedWorker(CPUWorker):
    """Records how much of a one-token request's page is filled, before and after its step."""

    def execute_model(self, plan):
        pages = [new.block_ids[0][0] for new in plan.scheduled_new_reqs if len(new.prompt_token_ids) == 1]
        before = [self._filled(page) for page in pages]
        output = super().execute_model(plan)
        for page, filled in zip(pages, before, strict=True):
            # A CPU worker zeroes without it, but a GPU worker would skip the page.
            zeroer = hasattr(self.model_runner, "_kv_block_zeroer")
            report = {"before": filled, "after": self._filled(page), "zeroer": zeroer}
            Path(os.environ["PAGE_REPORT"]).write_text(json.dumps(report))
        return output

    def _filled(self, page):
        layers = self.model_runner.kv_caches
        return sum(int(layer[page].count_nonzero()) / layer[page].numel() for layer in layers) / len(layers)
