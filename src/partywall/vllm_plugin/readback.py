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
    # A worker from outside vLLM's tree may keep its cache in any form. That costs P4, and not the replica.
    try:
        (group,) = worker.model_runner.kv_cache_config.kv_cache_groups
        pages = [_page(worker.vllm_config, layer, block) for layer in group.layer_names]
        for page in pages:
            page.fill_(1)
    except Exception as error:
        report(f"its cache can't be filled ({type(error).__name__}: {error})")
        return step()
    output = step()
    try:
        report(_read(pages, getattr(group, "kv_cache_spec", group).block_size))  # no spec since 0.35
    except Exception as error:
        report(f"its cache can't be read ({type(error).__name__}: {error})")
    return output


def _page(config: Any, layer: str, block: int) -> Any:
    """A view of the block in the layer's tensor."""
    cache = config.compilation_config.static_forward_context[layer].kv_cache
    parts, rest = divmod(len(cache), config.cache_config.num_gpu_blocks)  # a kernel may split blocks
    if rest or not parts:
        raise ValueError(f"{layer} is not laid out block by block")
    return cache[block * parts : (block + 1) * parts]


def _read(pages: list[Any], page_size: int) -> str:
    if not pages:
        return "its cache has no layers"
    # The request's own token is all that may be left. PyTorch can't count in 8-bit floats.
    stale = sum(int(page.float().count_nonzero()) * page_size > page.numel() for page in pages)
    return f"a reused page kept its contents in {stale} of {len(pages)} layers" if stale else ZEROED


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
