"""A vLLM worker that records how much of a one-token request's page is filled, before and after its step."""

import json
import os
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class InspectedWorker(CPUWorker):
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
