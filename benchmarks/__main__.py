"""The command line: `python -m benchmarks --help`."""

import asyncio
import itertools
import json
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import (
    chart,
    checkpoints,
    compare,
    conversations,
    disk_scaling,
    fairness,
    generation,
    libraries,
    neighbours,
    restore,
    results,
    scaling,
    starving,
)
from benchmarks.client import CHAT_MODEL, EMBED_MODEL, RERANK_MODEL
from benchmarks.targets import MINILM, BenchmarkError, Target, first_error, parse_target
from partywall.checkpoint.hub import Checkpoint
from partywall.config.models import Quantization

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

TARGET_HELP = "NAME=URL[,keys=FILE][,isolation=keys|salts|shared][,pid=N][,only=A+B]"
Runs = Annotated[int, typer.Option(min=1, help="Runs to take the median of; report at least 3.")]
Seed = Annotated[int | None, typer.Option(help="New each time by default, so that no cache has the prompts.")]
Output = Annotated[Path | None, typer.Option("--json", help="Save the figures and the hardware here.")]
Model = Annotated[str, typer.Option(help=f"A hub name, a folder, or {checkpoints.TINY} for random weights.")]
Embedder = Annotated[str, typer.Option(help="The hub name of the model for `embed`.")]
Count = Annotated[int, typer.Option(min=1)]
Prompt = Annotated[int, typer.Option(min=32, help="Tokens in a prompt.")]


@app.command("compare")
def compare_command(
    workloads: Annotated[list[str], typer.Argument(help=", ".join(compare.WORKLOADS))],
    target: Annotated[
        list[str], typer.Option(help=f"{TARGET_HELP}, or a library. The first is the subject.")
    ],
    runs: Runs = 3,
    seed: Seed = None,
    label: Annotated[str, typer.Option(help="Shown beside each workload in a chart.")] = "",
    embedder: Embedder = MINILM,
    output: Output = None,
) -> None:
    """Measure workloads on a subject and its peers, interleaved."""
    _check_names(workloads, list(compare.WORKLOADS))
    targets = [replace(parse_target(text), embedder=embedder) for text in target]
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


@app.command("conversations")
def conversations_command(
    peer: Annotated[list[str] | None, typer.Option(help=f"A running vLLM: {TARGET_HELP}")] = None,
    tenants: Count = 300,
    peer_tenants: Annotated[int | None, typer.Option(min=1, help="Fewer, to shorten a peer's run.")] = None,
    turns: Count = 3,
    prefix_tokens: Annotated[int, typer.Option(min=16, max=len(generation.COMMON_PREFIX))] = 512,
    input_tokens: Count = 64,
    output_tokens: Count = 16,
    at_once: Count = 8,
    kv_mib: Annotated[int, typer.Option(min=1, help="partywall's memory for KV, as the peers'.")] = 1024,
    model: Model = checkpoints.DEFAULT,
    quantize: Quantization | None = None,
    runs: Count = 1,
    seed: Seed = None,
    output: Output = None,
) -> None:
    """Start partywall with a disk tier, and measure many tenants' conversations on it and on its peers."""
    sizes = conversations.Sizes(tenants, turns, prefix_tokens, input_tokens, output_tokens, at_once)
    peers = {parse_target(text): replace(sizes, tenants=peer_tenants or tenants) for text in peer or []}
    if len({"partywall", *(target.name for target in peers)}) <= len(peer or []):
        raise BenchmarkError("two targets have the same name")
    seed = secrets.randbits(32) if seed is None else seed
    settings = {"seed": seed, "sizes": asdict(sizes), "peer_tenants": peer_tenants or tenants}

    async def measure(ours: Target, checkpoint: Checkpoint) -> None:
        ids = conversations.ids_by_label(checkpoint)
        async for so_far in conversations.comparisons({ours: sizes} | peers, ids, runs=runs, seed=seed):
            if output:
                results.save(output, **settings, label="", comparisons=[asdict(so_far)])
            print(results.comparison_table([so_far]), end="\n\n", flush=True)

    with _workspace(model) as (folder, checkpoint):
        server = conversations.deployment(
            folder, checkpoint, sizes, kv_bytes=kv_mib * 2**20, runs=runs, quantize=quantize
        )
        with server.running() as ours:
            asyncio.run(measure(ours, checkpoint))


@app.command("restore")
def restore_command(
    tokens: Prompt = 2000,
    model: Model = checkpoints.DEFAULT,
    runs: Runs = 7,
    seed: Seed = None,
    output: Output = None,
) -> None:
    """Start partywall, and measure a prompt's return from disk against computing it."""
    seed = secrets.randbits(32) if seed is None else seed
    with _workspace(model) as (folder, checkpoint):
        comparison = asyncio.run(restore.restore(folder, checkpoint, tokens=tokens, runs=runs, seed=seed))
    if output:
        results.save(output, seed=seed, label="", comparisons=[asdict(comparison)])
    print(results.comparison_table([comparison]))


@app.command("starving")
def starving_command(
    loads: Annotated[list[str] | None, typer.Argument(help=f"{', '.join(neighbours.LOADS)}; or all.")] = None,
    counts: Annotated[
        list[int] | None, typer.Option("--neighbours", min=1, help="How many. The default is 1, then 2.")
    ] = None,
    window: Annotated[int, typer.Option(min=768, help="In tokens. The pool holds four.")] = 1024,
    output_tokens: Annotated[int, typer.Option(min=1, help="Of the quiet tenant's requests.")] = 1,
    probes: Annotated[int, typer.Option(min=1, help="Its requests, sent each way.")] = fairness.PROBES,
    patience: Annotated[float, typer.Option(min=0, help="Seconds after which it counts as starved.")] = 15,
    model: Model = checkpoints.DEFAULT,
    seed: Seed = None,
    output: Output = None,
) -> None:
    """Start partywall, and measure a quiet tenant's latency while its neighbours do their worst."""
    _check_names(loads or [], list(neighbours.LOADS))
    seed = secrets.randbits(32) if seed is None else seed
    quiet = fairness.Quiet(output_tokens, probes, patience)
    outcomes: list[starving.Outcome] = []

    async def measure(target: Target, control: Target) -> None:
        cases = itertools.product(loads or neighbours.LOADS, counts or [1, 2])
        async for outcome in starving.outcomes(target, control, cases, quiet, window=window, seed=seed):
            outcomes.append(outcome)
            if output:
                results.save(output, seed=seed, starving=[asdict(each) for each in outcomes])

    with _workspace(model) as (folder, checkpoint):
        server, twin = (
            starving.deployment(folder / name, checkpoint, neighbours=max(counts or [2]), window=window)
            for name in ("shared", "control")
        )
        with server.running() as target, twin.running() as control:
            asyncio.run(measure(target, control))
            print(starving.starving_table(outcomes))
    if failed := next((outcome for outcome in outcomes if outcome.failure), None):
        raise BenchmarkError(f"{failed.load}, from {failed.neighbours}: {failed.failure}")


@app.command("disk-scaling")
def disk_scaling_command(
    tenants: Annotated[int, typer.Option(min=2, help="Of the small deployment.")] = 100,
    tokens: Prompt = 256,
    model: Model = checkpoints.TINY,
    runs: Runs = 3,
    seed: Seed = None,
    output: Output = None,
) -> None:
    """Restart partywall on a filled disk tier, and on one with ten times the tenants and the files."""
    seed = secrets.randbits(32) if seed is None else seed
    with _workspace(model) as (folder, checkpoint):
        sizes = asyncio.run(
            disk_scaling.disk_scaling(
                folder, checkpoint, tenants=tenants, tokens=tokens, runs=runs, seed=seed
            )
        )
    if output:
        results.save(output, seed=seed, restarts=[asdict(each) for restarts in sizes for each in restarts])
    print(disk_scaling.disk_scaling_table(sizes))


@app.command("config")
def config_command(
    source: Annotated[str, typer.Argument()] = checkpoints.DEFAULT,
    quantize: Quantization | None = None,
    pooling: Annotated[bool, typer.Option(help="Also serve the embedding and reranking models.")] = False,
    embedder: Embedder = MINILM,
) -> None:
    """Print a partywall config file that declares the common prefix of `saas`."""
    chat = {"name": CHAT_MODEL, "source": source, "shared_prefixes": [{"tokens": generation.COMMON_PREFIX}]}
    models = [chat]
    if pooling:
        models.append({"name": EMBED_MODEL, "source": embedder})
        models.append({"name": RERANK_MODEL, "source": libraries.RERANK_SOURCE})
    print(json.dumps({"models": [model | {"quantize": quantize} for model in models]}))  # JSON is YAML too


@app.command("chart")
def chart_command(files: list[Path]) -> None:
    """Print an SVG of the ratios in saved comparisons."""
    print(chart.chart(files), end="")


@contextmanager
def _workspace(model: str) -> Iterator[tuple[Path, Checkpoint]]:
    """A place for a server's folder, which is removed afterwards, and the model to serve."""
    with tempfile.TemporaryDirectory(prefix="partywall-benchmark-") as folder:
        yield Path(folder, "server"), checkpoints.find_or_write(model, Path(folder, "model"))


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
        print(f"error: {first_error(errors)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
