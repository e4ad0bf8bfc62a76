"""Shows P4 by experiment: a page is filled, handed to a request of one token, and read back.

The scheduler sends that request before any other. It takes the path of every request, so whatever skips the
zeroing, in the scheduler, a worker or a kernel, leaves the filling in the page.
"""

from collections.abc import Callable
from typing import Any

from partywall.vllm_plugin.settings import Handover

PROBE_ID = "partywall-zeroing"
ZEROED = "read back"


def run_probe(worker: Any, block: int, step: Callable[[], Any], report: Callable[[str], None]) -> Any:
    """Runs the probe's step on one of vLLM's workers, and returns what the step returns."""
    try:
        pages = _pages(worker, block)
        for page in pages.values():
            page.fill_(1)
    except Exception as error:  # a worker from outside vLLM's tree may keep its cache in any form
        report(f"its cache can't be filled ({type(error).__name__}: {error})")
        return step()
    output = step()
    page_size = worker.vllm_config.cache_config.block_size
    # The request's own token is all that may be left. There is no counting in 8-bit floats.
    stale = [name for name, page in pages.items() if page.float().count_nonzero() * page_size > page.numel()]
    report(f"a reused page kept its contents in {len(stale)} of {len(pages)} layers" if stale else ZEROED)
    return output


def _pages(worker: Any, block: int) -> dict[str, Any]:
    """A view of the block in each layer's tensor."""
    config = worker.vllm_config
    layers = config.compilation_config.static_forward_context
    (group,) = worker.model_runner.kv_cache_config.kv_cache_groups
    pages = {}
    for name in group.layer_names:
        cache = layers[name].kv_cache
        parts, rest = divmod(len(cache), config.cache_config.num_gpu_blocks)  # a kernel may split blocks
        if rest or not parts:
            raise ValueError(f"{name} is not laid out block by block")
        pages[name] = cache[block * parts : (block + 1) * parts]
    if not pages:
        raise ValueError("it has no layers")
    return pages


class Findings:
    """What the workers read back, on the scheduler's side."""

    def __init__(self, handover: Handover, workers: int) -> None:
        self._handover = handover
        self._reports: list[str | None] = [None] * workers

    def summary(self) -> str:
        """ZEROED if every worker says so, or else why not. A report may come after the probe has ended."""
        self._reports = [seen or self._handover.zeroing_report(n) for n, seen in enumerate(self._reports)]
        for rank, report in enumerate(self._reports):
            if report != ZEROED:
                return f"worker {rank}: {report or 'no report reached the scheduler'}"
        return ZEROED
