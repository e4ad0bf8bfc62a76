"""Runs any family's recipe over a batch of chunks, packed end to end."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from partywall.core.vectors import Floats
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.paged import KVPages, RowLayout
from partywall.engine.kernels.program import Program, Team
from partywall.engine.models.family import Family, TokenRows
from partywall.engine.models.layers import Layers
from partywall.engine.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Everything before them is in its pages already."""

    ids: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: range  # which of `ids` results are wanted for
    visible: int | None = None  # how many of the sequence's first tokens each sees; None is up to itself
    segment_ids: Sequence[int] = ()


class Network:
    def __init__(
        self,
        family: Family,
        weights: Weights,
        kv: KVPages,
        placement: RowLayout,
        team: Team,
        *,
        max_len: int,
        weight_format: type[Matrix],
        logits: bool = False,
    ) -> None:
        """Its results are last states, or with `logits`, those of the next token."""
        self._placement, self._team = placement, team
        self._layers = layers = Layers(
            family.shape,
            weights.beside(family.words),
            kv,
            placement,
            max_len=max_len,
            weight_format=weight_format,
        )
        self._embed = family.add_embeddings(layers)
        for index in range(family.shape.layers):
            family.add_layer(layers, index)
        self._out = family.add_last_norm(layers)
        if logits:
            self._out = family.add_logits(layers, self._out)
        self._whole = Program(layers.body, layers.tail)

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats | None]:
        """Each chunk's results, valid until the next call, or None if its values are not finite."""
        self._team.run(self._load(chunks), self._placement.rows)
        return self._finish(chunks)

    def forward_in_steps(self, chunks: Sequence[Chunk]) -> Generator[None, None, list[Floats | None]]:
        """The same, with a pause after each kernel. Meanwhile the team is free, but this network is not."""
        program = self._load(chunks)
        for call in range(program.length):
            self._team.run(program, self._placement.rows, start=call, stop=call + 1)
            yield
        return self._finish(chunks)

    def _load(self, chunks: Sequence[Chunk]) -> Program:
        """Returns what all their rows must go through."""
        placement, layers = self._placement, self._layers
        placement.clear()
        for chunk in chunks:
            placement.add(chunk.start, len(chunk.ids), chunk.pages, chunk.visible)
        layers.x.values[: placement.rows] = self._embed(
            TokenRows(
                ids=np.array([token for chunk in chunks for token in chunk.ids], np.intp),
                positions=placement.positions[: placement.rows],
                segment_ids=np.array([segment for chunk in chunks for segment in chunk.segment_ids], np.intp),
            )
        )
        return self._whole if all(len(chunk.outputs) == len(chunk.ids) for chunk in chunks) else layers.body

    def _finish(self, chunks: Sequence[Chunk]) -> list[Floats | None]:
        placement, layers = self._placement, self._layers
        x, qkv = layers.x.values[: placement.rows], layers.qkv.values[: placement.rows]
        finite_rows = np.logical_and(np.isfinite(x).all(axis=1), np.isfinite(qkv).all(axis=1))

        picks: list[int] = []
        row = 0
        for chunk in chunks:
            picks += range(row + chunk.outputs.start, row + chunk.outputs.stop)
            row += len(chunk.ids)
        if 0 < len(picks) < placement.rows:
            x[: len(picks)], qkv[: len(picks)] = x[picks], qkv[picks]
            placement.clear()
            for chunk in chunks:
                placement.add(
                    chunk.start + chunk.outputs.start, len(chunk.outputs), chunk.pages, chunk.visible
                )
            self._team.run(layers.tail, len(picks))

        results: list[Floats | None] = []
        row = pick = 0
        for chunk in chunks:
            out = self._out.values[pick : pick + len(chunk.outputs)]
            finite = finite_rows[row : row + len(chunk.ids)].all() and np.isfinite(out).all()
            results.append(out if finite else None)
            row, pick = row + len(chunk.ids), pick + len(out)
        return results
