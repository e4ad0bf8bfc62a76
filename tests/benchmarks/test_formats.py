"""The commands that measure the weight formats, run as their page says."""

import subprocess
import sys

from benchmarks import checkpoints
from tests.support.server import CHAT_MODEL


def rows_printed(*command):
    output = subprocess.check_output([sys.executable, "-m", *command], text=True)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if "|" in line]


def test_each_format_keeps_a_real_models_logprobs():
    rows = rows_printed("benchmarks.perplexity", CHAT_MODEL, "--windows", "1")
    mean_errors = {row[0]: float(row[3]) for row in rows[3:]}
    assert 0 < mean_errors["int16"] < 0.004 < mean_errors["int8"] < 0.1 < mean_errors["int4"] < 0.6


def test_every_workload_has_a_bound(tmp_path):
    folder = checkpoints.find_or_write(checkpoints.TINY, tmp_path / "model").folder
    rows = rows_printed("benchmarks.bounds", "int8", "--model", str(folder), "--runs", "1")
    bounds = {row[1]: row[2:4] for row in rows if row[0] == "int8" and len(row) == 6}
    assert list(bounds) == ["decode", "batch", "prefill", "embed"]
    assert (bounds["decode"][1], bounds["embed"][1]) == ("memory", "products")
