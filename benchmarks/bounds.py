"""Prints how near each weight format comes to what this machine's memory and arithmetic allow.

python -m benchmarks.bounds [FORMAT ...]

It runs the workloads' steps on the engine's models, with no server around them.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import median

from benchmarks import checkpoints, hardware
from benchmarks.generation import random_tokens
from benchmarks.results import markdown_table, significant
from benchmarks.targets import MINILM
from partywall.checkpoint.hub import find_checkpoint
from partywall.engine.generation.backend import DEFAULT_BATCH_TOKENS as DECODER_ROWS
from partywall.engine.kernels.dots import INT8_DOT, INT16_DOT
from partywall.engine.kernels.formats import FORMATS
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages
from partywall.engine.kernels.program import Team
from partywall.engine.models.decoder import build_decoder, kv_layout
from partywall.engine.models.encoder import Encoder, Passage
from partywall.engine.models.families import read_family
from partywall.engine.models.network import Chunk
from partywall.engine.models.weights import Weights
from partywall.engine.pooling.backend import DEFAULT_BATCH_TOKENS as ENCODER_ROWS
from partywall.engine.resources import usable_cores

UNQUANTISED = "none"
PROMPT = 1024


@dataclass(frozen=True)
class Step:
    run: Callable[[], object]
    linear_products: int
    attention_products: int
    bytes_read: float  # from memory, at the least


@dataclass(frozen=True)
class Workload:
    name: str
    units: int  # tokens or texts
    steps: Sequence[Step]

    def rate(self) -> float:
        start = time.perf_counter()
        for step in self.steps:
            step.run()
        return self.units / (time.perf_counter() - start)

    def bound(self, quantize: str | None, rates: dict[str, float]) -> tuple[float, str]:
        """The rate if each step took only the longer of its reading and its products, and which that is."""
        linear, attention = _product_rates(quantize, rates)
        reading = [step.bytes_read / rates["memory"] for step in self.steps]
        products = [
            step.linear_products / linear + step.attention_products / attention for step in self.steps
        ]
        limit = "memory" if sum(reading) > sum(products) else "products"
        return self.units / sum(map(max, reading, products)), limit


def _product_rates(quantize: str | None, rates: dict[str, float]) -> tuple[float, float]:
    """Of linear layers and of attention. On AMX, a product of int16 is four products of bytes."""
    if quantize is None:
        return rates["float32"], rates["float32"]
    if quantize == "int16":
        return max(rates["int16"], rates.get("AMX", 0) / 4), rates["int16"]
    return max(rates["int8"], rates.get("AMX", 0)), rates["int16"]


def decoder_workloads(source: str, quantize: str | None, team: Team) -> Iterator[Workload]:
    checkpoint, weight_format = find_checkpoint(source), FORMATS[quantize]
    family, weights = read_family(checkpoint, needs_logits=True), Weights(checkpoint)
    shape = family.shape
    layers, queries = shape.layers, shape.queries
    layout = kv_layout(shape, "int16", is_quantized=quantize is not None)
    pages = range(2 * PROMPT // PAGE_TOKENS)
    decoder = build_decoder(
        family, weights, KVPages(layout, len(pages)), team,
        max_rows=DECODER_ROWS, max_len=PROMPT, weight_format=weight_format,
    )  # fmt: skip
    tail = shape.hidden * (queries + 3 * shape.intermediate)  # what follows a layer's attention
    layer = tail + shape.hidden * (queries + 2 * shape.kv_heads * shape.head_dim)
    head = shape.vocab_size * shape.hidden
    head_bytes = head * (weight_format.for_vocabulary().bits or 16) / 8
    body_bytes = layers * layer * (weight_format.bits or 16) / 8
    ids = random_tokens(Random(0), PROMPT)

    def step(*chunks: Chunk) -> Step:
        rows, logits = sum(len(chunk.ids) for chunk in chunks), sum(len(chunk.outputs) for chunk in chunks)
        seen = sum(chunk.start + row + 1 for chunk in chunks for row in range(len(chunk.ids)))
        kv_bytes = sum(chunk.start for chunk in chunks) * layout.token_bytes
        seen_by_last = sum((chunk.start + len(chunk.ids)) * len(chunk.outputs) for chunk in chunks)
        return Step(  # only the rows whose logits are wanted go through all of the last layer
            partial(decoder.forward, chunks),
            rows * (layers * layer - tail) + logits * (tail + head),
            (seen * (layers - 1) + seen_by_last) * 2 * queries,
            body_bytes + bool(logits) * head_bytes + kv_bytes,
        )

    def streams(count: int, tokens: int) -> list[Step]:
        return [
            step(*(Chunk([ids[position + i]], position, pages[i::count], range(1)) for i in range(count)))
            for position in range(16, 16 + tokens)
        ]

    yield Workload("decode", 128, streams(1, 128))
    yield Workload("batch", 16 * 64, streams(16, 64))
    starts = range(0, PROMPT, DECODER_ROWS)
    last = range(PROMPT - starts[-1])[-1:]
    prompt = [
        step(Chunk(ids[i : i + DECODER_ROWS], i, pages, last if i == starts[-1] else range(0)))
        for i in starts
    ]
    yield Workload("prefill", PROMPT, prompt)


def encoder_workload(quantize: str | None, team: Team) -> Workload:
    checkpoint = find_checkpoint(MINILM)
    family = read_family(checkpoint)
    shape = family.shape
    encoder = Encoder(
        family,
        Weights(checkpoint),
        team,
        max_rows=ENCODER_ROWS,
        max_len=ENCODER_ROWS,
        weight_format=FORMATS[quantize],
    )
    random, batches = Random(0), [list[Passage]()]
    for length in random.sample(range(12, 160), 128):
        if sum(len(passage.ids) for passage in batches[-1]) + length > ENCODER_ROWS:
            batches.append([])
        batches[-1].append(Passage(random_tokens(random, length), [0] * length, length, range(length)))

    def step(batch: list[Passage]) -> Step:
        lengths, width = [len(passage.ids) for passage in batch], shape.layers * shape.hidden
        linear = sum(lengths) * width * (4 * shape.hidden + 2 * shape.intermediate)
        attention = sum(length**2 for length in lengths) * 2 * width
        return Step(partial(encoder.forward, batch), linear, attention, 0)  # its weights fit in the cache

    return Workload("embed", 128, [step(batch) for batch in batches])


def main() -> None:
    names = [name or UNQUANTISED for name in FORMATS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", default=names, metavar="FORMAT", help=", ".join(names))
    parser.add_argument("--model", default=checkpoints.DEFAULT, help="a decoder that is stored in 16 bits")
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(names):
        parser.error(f"{unknown.pop()} is not one of {', '.join(names)}")

    measured = []
    with closing(Team(usable_cores())) as team:
        probes = hardware.probes(team)
        rates = dict.fromkeys(probes, 0.0)
        for name in arguments.formats:
            quantize = None if name == UNQUANTISED else name
            for workload in (
                *decoder_workloads(arguments.model, quantize, team),
                encoder_workload(quantize, team),
            ):
                samples = []
                for _ in range(arguments.runs):
                    rates = {probe: max(best, probes[probe]()) for probe, best in rates.items()}
                    samples.append(workload.rate())
                measured.append((name, workload.name, partial(workload.bound, quantize), samples))

    print(f"int16: {INT16_DOT.name}. int8: {INT8_DOT.name}.\n")
    peaks = [[probe, significant(rate / 1e9)] for probe, rate in rates.items()]
    print(markdown_table([["best probe", "billion bytes or products a second"], *peaks]), end="\n\n")
    rows = [["format", "workload", "bound, a second", "set by", "median run", "best run"]]
    for name, workload_name, bound_at, samples in measured:
        bound, limit = bound_at(rates)
        shares = [f"{figure / bound:.0%}" for figure in (median(samples), max(samples))]
        rows.append([name, workload_name, significant(bound), limit, *shares])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
