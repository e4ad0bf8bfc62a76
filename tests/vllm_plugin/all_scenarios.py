"""Gathers the scenarios, and pairs each with the layouts of vLLM's cache that it holds for."""

from tests.vllm_plugin import declaring_scenarios, turn_scenarios  # noqa: F401
from tests.vllm_plugin.scenarios import FULL_LAYOUTS, REDUCED_LAYOUTS, REDUCED_SCENARIOS, SCENARIOS

RUNS = [
    (name, layout, scenario)
    for layouts, scenarios in (
        (FULL_LAYOUTS, SCENARIOS + declaring_scenarios.SCENARIOS),
        (REDUCED_LAYOUTS, REDUCED_SCENARIOS + declaring_scenarios.SCENARIOS),
    )
    for name, layout in layouts.items()
    for scenario in scenarios
]
