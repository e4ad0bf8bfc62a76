"""The command line: `python -m benchmarks --help`."""

import asyncio
import json
import secrets
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmarks import chart, compare, generation, libraries, results, scaling
from benchmarks.client import CHAT_MODEL, EMBED_MODEL, RERANK_MODEL
from benchmarks.targets import BenchmarkError, parse_target

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

TARGET_HELP = "NAME=URL[,keys=FILE][,isolation=keys|salts|shared][,pid=N][,only=A+B]"
Runs = Annotated[int, typer.Option(min=1, help="Runs to take the median of; report at least 3.")]
Seed = Annotated[int | None, typer.Option(help="New each time by default, so that no cache has the prompts.")]
Output = Annotated[Path | None, typer.Option("--json", help="Save the figures and the hardware here.")]


@app.command("compare")
def compare_command(
    workloads: Annotated[list[str], typer.Argument(help=", ".join(compare.WORKLOADS))],
    target: Annotated[
        list[str], typer.Option(help=f"{TARGET_HELP}, or a library. The first is the subject.")
    ],
    runs: Runs = 3,
    seed: Seed = None,
    label: Annotated[str, typer.Option(help="Shown beside each workload in a chart.")] = "",
    output: Output = None,
) -> None:
    """Measure workloads on a subject and its peers, interleaved."""
    _check_names(workloads, list(compare.WORKLOADS))
    targets = [parse_target(text) for text in target]
    if len({target.name for target in targets}) < len(targets):
        raise BenchmarkError("two targets have the same name")
    seed = secrets.randbits(32) if seed is None else seed
    done = []
    for workload in workloads:
        done.append(asyncio.run(compare.compare(workload, targets, runs, seed)))
        if output:  # after each, so that a later failure loses nothing
            results.save(output, seed=seed, label=label, comparisons=[asdict(each) for each in done])
    print(results.comparison_table(done))


@app.command("scaling")
def scaling_command(
    loads: Annotated[list[str], typer.Argument(help=", ".join(scaling.LOADS))],
    target: Annotated[str, typer.Option(help=TARGET_HELP)],
    runs: Runs = 3,
    seed: Seed = None,
    output: Output = None,
) -> None:
    """Measure one server's time and memory at a load and at ten times that load."""
    _check_names(loads, list(scaling.LOADS))
    seed = secrets.randbits(32) if seed is None else seed
    points = asyncio.run(scaling.scaling(parse_target(target), loads, runs, seed))
    if output:
        results.save(output, seed=seed, scaling=[asdict(point) for point in points])
    print(scaling.scaling_table(points))


@app.command("config")
def config_command(
    source: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: Literal["int8"] | None = None,
    pooling: Annotated[bool, typer.Option(help="Also serve the embedding and reranking models.")] = False,
) -> None:
    """Print a partywall config file that declares the common prefix of `saas`."""
    chat = {"name": CHAT_MODEL, "source": source, "shared_prefixes": [{"tokens": generation.COMMON_PREFIX}]}
    models = [chat | {"quantize": quantize} if quantize else chat]
    if pooling:
        models.append({"name": EMBED_MODEL, "source": libraries.EMBED_SOURCE})
        models.append({"name": RERANK_MODEL, "source": libraries.RERANK_SOURCE})
    print(json.dumps({"models": models}))  # JSON is YAML too


@app.command("chart")
def chart_command(files: list[Path]) -> None:
    """Print an SVG of the ratios in saved comparisons."""
    print(chart.chart(files), end="")


def _check_names(given: list[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise BenchmarkError(f"{unknown[0]} is not one of {', '.join(known)}")


def main() -> None:
    # Ending by an exception, however asked to, resumes the servers that are paused.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="python -m benchmarks")
    except* BenchmarkError as errors:
        print(f"error: {errors.exceptions[0]}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
