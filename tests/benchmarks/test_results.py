from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from benchmarks.chart import chart
from benchmarks.results import Comparison, save
from benchmarks.targets import BenchmarkError

SPEED = Comparison("decode", "tokens/s", True, {"ours": [30, 1000, 20], "<peer> & co": [10, 1, 11]})
SLOWDOWN = Comparison("fairness-1", "slowdown", False, {"ours": [4], "peer": [2]})


def test_a_ratio_is_of_medians_and_above_one_when_the_subject_is_better():
    assert SPEED.ratios() == {"<peer> & co": 3}
    assert SLOWDOWN.ratios() == {"peer": 0.5}


def test_the_chart_draws_ratios_to_scale_and_names_as_text(tmp_path):
    file = tmp_path / "saved.json"
    save(file, label="", comparisons=[asdict(SPEED), asdict(SLOWDOWN)])
    svg = ElementTree.fromstring(chart([file]))
    _, ahead, behind = svg.findall("{*}rect")
    assert float(ahead.get("width")) / float(behind.get("width")) == pytest.approx(6, rel=0.01)
    assert ahead.get("fill") != behind.get("fill")
    assert {"vs <peer> & co", "3.00", "30.0 vs 10.0 tokens/s"} <= {t.text for t in svg.findall("{*}text")}


def test_the_chart_names_a_file_of_another_kind(tmp_path):
    file = tmp_path / "scaling.json"
    save(file, scaling=[])
    with pytest.raises(BenchmarkError, match=r"scaling\.json is not a saved comparison"):
        chart([file])
