"""The plug-in on vLLM's own scheduler. No model runs, so the wheel for GPUs will do."""

import json
import subprocess

import pytest

from tests.vllm_plugin.all_scenarios import RUNS
from tests.vllm_plugin.models import write_model
from tests.vllm_plugin.replica import environment, program
from tests.vllm_plugin.scenarios import FULL_LAYOUTS, REDUCED_LAYOUTS

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), "full")

    def run(module):
        script = [program("python"), "-m", f"tests.vllm_plugin.{module}", model]
        done = subprocess.run(script, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-4000:]
        return done.stdout.splitlines()

    return run


def test_the_scenarios_hold(run):
    assert sum(line.startswith("running") for line in run("real_engine")) == 2 * len(RUNS)


def test_an_untested_release_runs_only_if_it_behaves_the_same(run):
    verdicts = json.loads(run("altered_release")[-1])
    assert {verdicts.pop(name) for name in FULL_LAYOUTS | REDUCED_LAYOUTS} == {"accepted"}
    differences = {
        "makes its own keys": "one scope hits another's prompt",
        "zeroes nothing": "hands out a block without having it zeroed",
        "drops the answer": "the status probe gets no answer",
        "frees blocks elsewhere": "a request never ends",
        "asks nobody": "started a request without asking the plug-in",
        "pauses nothing": "it pauses no request for another",
        "renames a method": "TypeError",
    }
    assert verdicts.keys() == differences.keys()
    for change, named in differences.items():
        assert verdicts[change].startswith("vLLM 0.99.0 differs")
        assert named in verdicts[change]
