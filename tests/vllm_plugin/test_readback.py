"""The read-back of P4, on real tensors in the layouts that vLLM's workers use."""

from types import SimpleNamespace

import pytest
import torch

from partywall.vllm_plugin.readback import ZEROED, Findings, run_probe
from partywall.vllm_plugin.settings import Handover

BLOCKS, PAGE, BLOCK = 4, 16, 2


def probe(layers, zero):
    """`zero` is what the worker does to each layer before it writes the request's token."""
    names = [f"layer {n}" for n in range(len(layers))]
    context = {name: SimpleNamespace(kv_cache=layer) for name, layer in zip(names, layers, strict=True)}
    worker = SimpleNamespace(
        vllm_config=SimpleNamespace(
            cache_config=SimpleNamespace(num_gpu_blocks=BLOCKS),
            compilation_config=SimpleNamespace(static_forward_context=context),
        ),
        model_runner=SimpleNamespace(
            kv_cache_config=SimpleNamespace(
                kv_cache_groups=[SimpleNamespace(layer_names=names, block_size=PAGE)]
            )
        ),
    )

    def step():
        for number, layer in enumerate(layers):
            zero(number, layer)
            layer[BLOCK * len(layer) // BLOCKS, :, 0].fill_(3)
        return "output"

    reports = []
    assert run_probe(worker, BLOCK, step, reports.append) == "output"
    (report,) = reports
    return report


def layers(parts=1, dtype=torch.float32):
    return [torch.zeros(BLOCKS * parts, 2, PAGE // parts, 8, dtype=dtype) for _ in range(2)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint8])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_zeroed_page_is_confirmed_and_no_other_is_touched(parts, dtype):
    cache = layers(parts, dtype)
    assert probe(cache, lambda _, layer: layer[BLOCK * parts : (BLOCK + 1) * parts].zero_()) == ZEROED
    assert [int(layer.float().count_nonzero()) for layer in cache] == [2 * 8] * 2


@pytest.mark.parametrize(
    ("parts", "zero", "stale"),
    [
        (1, lambda number, layer: None, 2),
        (1, lambda number, layer: number or layer[BLOCK].zero_(), 1),
        (1, lambda number, layer: layer[BLOCK].view(-1)[:-1].zero_(), 2),
        (2, lambda number, layer: layer[BLOCK].zero_(), 2),
    ],
    ids=["nothing", "one layer", "all but one value", "the wrong block"],
)
def test_whatever_a_worker_leaves_is_found(parts, zero, stale):
    assert probe(layers(parts), zero) == f"a reused page kept its contents in {stale} of 2 layers"


def test_a_cache_of_an_unknown_form_is_not_confirmed():
    assert "not laid out block by block" in probe(
        [torch.zeros(3, 2, PAGE, 8)], lambda _, layer: layer.zero_()
    )
    assert "no layers" in probe([], None)


def test_a_cache_that_cannot_be_read_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "count_nonzero", None)
    assert probe(layers(), lambda _, layer: layer.zero_()).startswith("its cache can't be read (TypeError")


def test_every_worker_must_report(tmp_path):
    handover = Handover(tmp_path)
    findings = Findings(handover, workers=2)
    handover.report_zeroing(0, ZEROED)
    assert findings.summary() == "worker 1: no report reached the scheduler"
    handover.report_zeroing(1, ZEROED)
    assert findings.summary() == ZEROED
    for report in tmp_path.iterdir():  # as a cleaner of temporary files would
        report.unlink()
    assert findings.summary() == ZEROED
