"""The decoder: Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.core.partition import pages_for
from partywall.engine.kernels.attention.attend import attend
from partywall.engine.kernels.heads import norm_heads, rotate
from partywall.engine.kernels.linear import Then, linear
from partywall.engine.kernels.matrix import Matrix, interleave
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.norms import rms_norm
from partywall.engine.kernels.paged import PAGE_TOKENS, KVPages, RowLayout, write_kv
from partywall.engine.kernels.program import Program, Team
from partywall.engine.models.decoder_config import DecoderConfig
from partywall.engine.models.rope import rotation_table
from partywall.engine.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Everything before them is in its pages already."""

    ids: Sequence[int]
    start: int
    pages: Sequence[int]
    logits: int  # for how many of the last tokens logits are wanted


class Decoder:
    def __init__(
        self, config: DecoderConfig, weights: Weights, kv: KVPages, team: Team,
        *, max_rows: int, max_len: int, weight_format: type[Matrix],
    ) -> None:  # fmt: skip
        self._config, self._weights, self._kv, self._team = config, weights, kv, team
        self._arena, self._format = Arena(), weight_format
        self._placement = RowLayout(max_rows, max_rows * pages_for(max_len, PAGE_TOKENS))
        self._rotations = rotation_table(config.rope, config.head_dim, max_len)

        self._x = Rows.allocate(max_rows, config.hidden)  # the residual stream
        self._normed = Rows.allocate(max_rows, config.hidden)
        self._qkv = Rows.allocate(max_rows, (config.heads + 2 * config.kv_heads) * config.head_dim)
        self._attended = Rows.allocate(max_rows, config.heads * config.head_dim)
        self._gated = Rows.allocate(max_rows, config.intermediate)
        self._logits = Rows.allocate(max_rows, config.vocab_size)

        self._embeddings = self._pack_vocabulary("model.embed_tokens")
        # Once the last layer has its keys and values, only the rows whose logits are wanted go on.
        self._body, self._tail = Program(), Program()
        for layer in range(len(config.sliding_windows)):
            rest = self._tail if layer == len(config.sliding_windows) - 1 else self._body
            self._add_keys_and_values(self._body, layer)
            self._add_attention(rest, layer)
            self._add_mlp(rest, layer)
        self._add_head(self._tail)
        self._whole = Program(self._body, self._tail)
        weights.finish("*.rotary_emb.inv_freq")

    @staticmethod
    def size(weights: Weights, weight_format: type[Matrix]) -> int:
        """About how many bytes it will take."""
        vocabulary_format = weight_format.for_vocabulary()
        return weights.size(lambda name: (weight_format if ".layers." in name else vocabulary_format).bits)

    def forward(self, chunks: Sequence[Chunk]) -> list[NDArray[np.float32] | None]:
        """Each chunk's logits, valid until the next call, or None if its values are not finite."""
        placement = self._placement
        placement.clear()
        picks: list[int] = []
        for chunk in chunks:
            placement.add(chunk.start, len(chunk.ids), chunk.pages)
            picks += range(placement.rows - chunk.logits, placement.rows)
        x, qkv = self._x.values[: placement.rows], self._qkv.values[: placement.rows]
        x[:] = self._embeddings.rows(np.array([token for chunk in chunks for token in chunk.ids]))
        self._team.run(self._whole if len(picks) == placement.rows else self._body, placement.rows)
        finite_rows = np.logical_and(np.isfinite(x).all(axis=1), np.isfinite(qkv).all(axis=1))

        if 0 < len(picks) < placement.rows:
            x[: len(picks)], qkv[: len(picks)] = x[picks], qkv[picks]
            placement.clear()
            for chunk in chunks:
                placement.add(chunk.start + len(chunk.ids) - chunk.logits, chunk.logits, chunk.pages)
            self._team.run(self._tail, len(picks))

        logits = self._logits.values[: len(picks)]
        results: list[NDArray[np.float32] | None] = []
        row = pick = 0
        for chunk in chunks:
            rows, wanted = slice(row, row + len(chunk.ids)), slice(pick, pick + chunk.logits)
            finite = finite_rows[rows].all() and np.isfinite(logits[wanted]).all()
            results.append(logits[wanted] if finite else None)
            row, pick = rows.stop, wanted.stop
        return results

    def _add_keys_and_values(self, program: Program, layer: int) -> None:
        config, qkv, name = self._config, self._qkv, f"model.layers.{layer}"
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        weights, biases = zip(
            *(
                self._take(
                    f"{name}.self_attn.{part}_proj", count * config.head_dim, config.hidden, config.qkv_bias
                )
                for part, count in heads.items()
            ),
            strict=True,
        )

        self._add_norm(program, f"{name}.input_layernorm")
        linear(program, self._normed, self._pack(np.concatenate(weights), np.concatenate(biases)), qkv)
        if config.head_norms:
            norms = [
                self._weights.take(f"{name}.self_attn.{part}_norm.weight", config.head_dim) for part in "qk"
            ]
            norm_heads(program, qkv, np.repeat(norms, [heads["q"], heads["k"]], axis=0), config.norm_epsilon)
        rotate(program, qkv, heads["q"] + heads["k"], self._rotations, self._placement.positions)
        write_kv(program, qkv, self._kv, layer, self._placement)

    def _add_attention(self, program: Program, layer: int) -> None:
        config, name = self._config, f"model.layers.{layer}.self_attn.o_proj"
        output = self._take(name, config.hidden, self._attended.width, config.output_bias)
        attend(
            program,
            self._qkv,
            self._kv,
            layer,
            self._placement,
            self._attended,
            config.sliding_windows[layer],
        )
        linear(program, self._attended, self._pack(*output), self._x, Then.ADD)

    def _add_mlp(self, program: Program, layer: int) -> None:
        config, name = self._config, f"model.layers.{layer}"
        gate = self._take(f"{name}.mlp.gate_proj", config.intermediate, config.hidden, config.mlp_bias)
        up = self._take(f"{name}.mlp.up_proj", config.intermediate, config.hidden, config.mlp_bias)
        down = self._take(f"{name}.mlp.down_proj", config.hidden, config.intermediate, config.mlp_bias)

        self._add_norm(program, f"{name}.post_attention_layernorm")
        linear(program, self._normed, self._pack(*map(interleave, gate, up)), self._gated, Then.SWIGLU)
        linear(program, self._gated, self._pack(*down), self._x, Then.ADD)

    def _add_head(self, program: Program) -> None:
        config, output = self._config, self._embeddings
        # Like Transformers, trust an output layer that is stored over a config that calls it tied.
        if "lm_head.weight" in self._weights or not config.tied_embeddings:
            output = self._pack_vocabulary("lm_head")
        self._add_norm(program, "model.norm")
        linear(program, self._normed, output, self._logits)

    def _add_norm(self, program: Program, name: str) -> None:
        weight = self._weights.take(f"{name}.weight", self._config.hidden)
        rms_norm(program, self._x, weight, self._config.norm_epsilon, self._normed)

    def _take(
        self, name: str, outputs: int, inputs: int, bias: bool = False
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        weight = self._weights.take(f"{name}.weight", outputs, inputs)
        return weight, self._weights.take(f"{name}.bias", outputs) if bias else np.zeros(outputs, np.float32)

    def _pack(self, weight: NDArray[Any], bias: NDArray[Any]) -> Matrix:
        return self._format(self._arena, weight, bias)

    def _pack_vocabulary(self, name: str) -> Matrix:
        weight, _ = self._take(name, self._config.vocab_size, self._config.hidden)
        return self._format.for_vocabulary()(self._arena, weight)
