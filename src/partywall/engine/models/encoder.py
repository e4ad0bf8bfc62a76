"""The encoder: BERT, RoBERTa and XLM-RoBERTa, over inputs packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.core.partition import pages_for
from partywall.engine.kernels.attention.attend import attend
from partywall.engine.kernels.linear import Then, linear
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.norms import layer_norm
from partywall.engine.kernels.paged import PAGE_TOKENS, KVLayout, KVPages, RowLayout, write_kv
from partywall.engine.kernels.program import Program, Team
from partywall.engine.models.encoder_config import EncoderConfig
from partywall.engine.models.weights import Weights

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Passage:
    """One whole input, without pads."""

    ids: Sequence[int]
    segment_ids: Sequence[int]
    visible: int  # how many of the first tokens are attended to
    outputs: int  # for how many of the first tokens states are wanted


class Encoder:
    def __init__(
        self,
        config: EncoderConfig,
        weights: Weights,
        team: Team,
        *,
        max_rows: int,
        weight_format: type[Matrix],
    ) -> None:
        self._config, self._weights, self._team = config, weights, team
        self._arena, self._format = Arena(), weight_format
        self.prefix = next(
            (name for name in ("bert.", "roberta.") if f"{name}embeddings.word_embeddings.weight" in weights),
            "",
        )
        # Keys and values don't outlive their layer, so all layers use the same pages.
        layout = KVLayout(1, config.heads, config.heads, config.hidden // config.heads)
        if weight_format.bits:
            layout = replace(layout, dtype="int16", is_quantized=True)
        self._kv = KVPages(layout, max_rows)
        self._placement = RowLayout(max_rows, max_rows)

        self._x = Rows.allocate(max_rows, config.hidden)  # the residual stream
        self._qkv = Rows.allocate(max_rows, 3 * config.hidden)
        self._attended = Rows.allocate(max_rows, config.hidden)
        self._expanded = Rows.allocate(max_rows, config.intermediate)

        self._words = self._take("embeddings.word_embeddings.weight", config.vocab_size, config.hidden)
        self._segments = self._take("embeddings.token_type_embeddings.weight", config.segments, config.hidden)
        self._positions = self._take("embeddings.position_embeddings.weight", config.positions, config.hidden)

        # Once the last layer has its keys and values, only the rows whose states are wanted go on.
        self._body, self._tail = Program(), Program()
        self._add_norm(self._body, "embeddings.LayerNorm")
        for layer in range(config.layers):
            name, rest = f"encoder.layer.{layer}", self._tail if layer == config.layers - 1 else self._body
            self._add_keys_and_values(self._body, name)
            self._add_attention(rest, name)
            self._add_mlp(rest, name)

    @staticmethod
    def size(weights: Weights, weight_format: type[Matrix]) -> int:
        """About how many bytes it will take. Embeddings are only looked up, so they stay as stored."""
        return weights.size(lambda name: weight_format.bits if "encoder.layer." in name else None)

    def forward(self, passages: Sequence[Passage]) -> list[Floats]:
        """Each passage's last states, as [output, hidden], valid until the next call."""
        rows = _spans([len(passage.ids) for passage in passages])
        pages = _spans([pages_for(len(passage.ids), PAGE_TOKENS) for passage in passages])
        outputs = _spans([passage.outputs for passage in passages])
        x, qkv = self._x.values, self._qkv.values
        try:
            for passage, span in zip(passages, rows, strict=True):
                self._embed(passage, x[span.start : span.stop])
            self._run(self._body, passages, rows, pages)
            if outputs != rows:
                wanted = [
                    row for span, output in zip(rows, outputs, strict=True) for row in span[: len(output)]
                ]
                x[: len(wanted)], qkv[: len(wanted)] = x[wanted], qkv[wanted]
            self._run(self._tail, passages, outputs, pages)
        finally:
            self._kv.memory[: pages[-1].stop] = 0
        return [x[span.start : span.stop] for span in outputs]

    def _embed(self, passage: Passage, out: Floats) -> None:
        ids, pad_id = np.array(passage.ids), self._config.roberta_pad_id
        positions = np.arange(len(ids))
        if pad_id is not None:
            positions = np.cumsum(ids != pad_id) * (ids != pad_id) + pad_id
        out[:] = self._words[ids]
        out += self._segments[np.array(passage.segment_ids) if self._config.reads_segments else 0]
        out += self._positions[positions]

    def _run(
        self, program: Program, passages: Sequence[Passage], rows: Sequence[range], pages: Sequence[range]
    ) -> None:
        self._placement.clear()
        for passage, span, own_pages in zip(passages, rows, pages, strict=True):
            self._placement.add(0, len(span), own_pages, passage.visible)
        self._team.run(program, self._placement.rows)

    def _add_keys_and_values(self, program: Program, name: str) -> None:
        parts = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
        linear(program, self._x, self._pack(parts, self._config.hidden, self._config.hidden), self._qkv)
        write_kv(program, self._qkv, self._kv, 0, self._placement)

    def _add_attention(self, program: Program, name: str) -> None:
        output = self._pack([f"{name}.attention.output.dense"], self._config.hidden, self._config.hidden)
        attend(program, self._qkv, self._kv, 0, self._placement, self._attended)
        linear(program, self._attended, output, self._x, Then.ADD)
        self._add_norm(program, f"{name}.attention.output.LayerNorm")

    def _add_mlp(self, program: Program, name: str) -> None:
        up = self._pack([f"{name}.intermediate.dense"], self._config.intermediate, self._config.hidden)
        down = self._pack([f"{name}.output.dense"], self._config.hidden, self._config.intermediate)
        linear(program, self._x, up, self._expanded, Then.ROUGH_GELU if up.bits else Then.GELU)
        linear(program, self._expanded, down, self._x, Then.ADD)
        self._add_norm(program, f"{name}.output.LayerNorm")

    def _add_norm(self, program: Program, name: str) -> None:
        parts = ("gamma", "beta") if f"{self.prefix}{name}.gamma" in self._weights else ("weight", "bias")
        weight, bias = (self._take(f"{name}.{part}", self._config.hidden) for part in parts)
        layer_norm(program, self._x, weight, bias, self._config.norm_epsilon)

    def _pack(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        """Linear layers that read the same rows, side by side."""
        weight = np.concatenate([self._take(f"{name}.weight", outputs, inputs) for name in names])
        bias = np.concatenate([self._take(f"{name}.bias", outputs) for name in names])
        return self._format(self._arena, weight, bias)

    def _take(self, name: str, *shape: int) -> NDArray[Any]:
        return self._weights.take(self.prefix + name, *shape)


def _spans(sizes: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
