"""python -m benchmarks.probes {tuning,held_out,limits,cost}"""

import argparse
from importlib import import_module

from benchmarks.probes import cost, rates

parser = argparse.ArgumentParser(description="Measure the probe monitor on synthetic traffic, in process.")
parser.add_argument("what", choices=["tuning", "held_out", "limits", "cost"])
parser.add_argument("--runs", type=int, default=100, help="seeded runs of each kind of traffic")
arguments = parser.parse_args()

if arguments.what == "cost":
    cost.report()
else:
    family = import_module(f"benchmarks.probes.{arguments.what}")
    rates.report("Enumeration", family.ENUMERATION, arguments.runs, rates.PROBES)
    rates.report("Ordinary", family.ORDINARY, arguments.runs, rates.ORDINARY_REQUESTS)
