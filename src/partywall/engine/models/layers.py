"""The layers that families share. Each packs its weights and appends kernel calls to the forward pass."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.kernels.attention.attend import attend
from partywall.engine.kernels.heads import norm_heads, rotate
from partywall.engine.kernels.linear import Then, linear
from partywall.engine.kernels.matrix import Matrix, interleave
from partywall.engine.kernels.memory import Arena, Rows
from partywall.engine.kernels.norms import layer_norm, rms_norm
from partywall.engine.kernels.paged import KVPages, RowLayout, write_kv
from partywall.engine.kernels.program import Program
from partywall.engine.kernels.scaling import add_scaled, scale
from partywall.engine.models.rope import Rope
from partywall.engine.models.settings import Shape
from partywall.engine.models.weights import Dense, Tensors


class Layers:
    """`x` is the residual stream. Any other rows that a method returns hold until it is called again."""

    def __init__(
        self,
        shape: Shape,
        tensors: Tensors,
        kv: KVPages,
        placement: RowLayout,
        *,
        max_len: int,
        weight_format: type[Matrix],
    ) -> None:
        self.tensors, self.max_len = tensors, max_len
        self._shape, self._kv, self._placement = shape, kv, placement
        self._arena, self._format = Arena(), weight_format
        self._rotations = cache(lambda rope: rope.table(max_len))

        self._allocate = partial(Rows.allocate, len(placement.positions))
        self.x = self._allocate(shape.hidden)
        self.qkv = self._allocate(sum(shape.qkv_widths))
        self._normed = self._allocate(shape.hidden)
        self._attended = self._allocate(shape.queries)
        self._expanded = self._allocate(shape.intermediate)

        # Once the last layer has its keys and values, only the rows whose output is wanted go on.
        self.body, self.tail = Program(), Program()
        self._program = self.body
        self._attentions = 0

    @staticmethod
    def row_bytes(shape: Shape) -> int:
        """About what each row of a batch takes in the buffers."""
        return 4 * (2 * shape.hidden + sum(shape.qkv_widths) + shape.queries + shape.intermediate)

    # Norms

    def rms_norm(self, weight: NDArray[Any], x: Rows | None = None) -> Rows:
        rms_norm(self._program, x or self.x, weight, self._shape.norm_epsilon, self._normed)
        return self._normed

    def layer_norm(self, norm: Dense, *, in_place: bool = False) -> Rows:
        out = self.x if in_place else self._normed
        layer_norm(self._program, self.x, norm.weight, norm.bias, self._shape.norm_epsilon, out)
        return out

    # Attention, in the order of its steps

    def project(self, x: Rows, qkv: Dense) -> None:
        linear(self._program, x, self._pack(qkv), self.qkv)

    def norm_heads(self, queries: NDArray[Any], keys: NDArray[Any]) -> None:
        weights = np.repeat([queries, keys], [self._shape.heads, self._shape.kv_heads], axis=0)
        norm_heads(self._program, self.qkv, weights, self._shape.norm_epsilon)

    def rotate(self, rope: Rope) -> None:
        shape, table = self._shape, self._rotations(rope)
        rotate(
            self._program,
            self.qkv,
            shape.heads + shape.kv_heads,
            shape.head_dim,
            table,
            self._placement.positions,
        )

    def attend(
        self,
        *,
        reach: int | None = None,
        score_scale: float | None = None,
        biases: NDArray[np.float32] | None = None,
    ) -> Rows:
        """A token sees those within `reach` of it. Scores are scaled by the head's size, unless told."""
        shape, usual_scale = self._shape, self._shape.head_dim**-0.5
        if score_scale is not None and score_scale != usual_scale:
            self.scale(self.qkv, score_scale / usual_scale, width=shape.queries)
        layer = self._attentions % self._kv.layout.layers  # an encoder's layers all use the same pages
        write_kv(self._program, self.qkv, self._kv, layer, self._placement)
        self._attentions += 1
        if self._attentions == shape.layers:
            self._program = self.tail
        attend(
            self._program,
            self.qkv,
            self._kv,
            layer,
            self._placement,
            self._attended,
            reach=reach,
            biases=biases,
        )
        return self._attended

    # The first half of an MLP

    def gelu(self, x: Rows, up: Dense) -> Rows:
        linear(
            self._program,
            x,
            self._pack(up),
            self._expanded,
            Then.ROUGH_GELU if self._format.bits else Then.GELU,
        )
        return self._expanded

    def gated(self, x: Rows, gate: Dense, up: Dense, kind: Then) -> Rows:
        both = Dense(interleave(gate.weight, up.weight), interleave(gate.bias, up.bias))
        linear(self._program, x, self._pack(both), self._expanded, kind)
        return self._expanded

    # The end of attention or of an MLP

    def add(self, x: Rows, dense: Dense, *, factor: float = 1, norm: NDArray[Any] | None = None) -> None:
        """Add `dense(x)` to the residual stream, after an RMS `norm` and times `factor`."""
        if factor == 1 and norm is None:
            linear(self._program, x, self._pack(dense), self.x, Then.ADD)
            return
        linear(self._program, x, self._pack(dense), self._normed)
        if norm is not None:
            self.rms_norm(norm, self._normed)
        add_scaled(self._program, self._normed, factor, self.x)

    # A decoder's two ends

    def vocabulary(self, weight: NDArray[Any]) -> Matrix:
        """Embeddings, an output layer, or both."""
        return self._format.for_vocabulary()(self._arena, weight)

    def logits(self, x: Rows, vocabulary: Matrix) -> Rows:
        out = self._allocate(vocabulary.outputs)
        linear(self._program, x, vocabulary, out)
        return out

    def scale(self, x: Rows, factor: float, *, width: int | None = None) -> None:
        if factor != 1:
            scale(self._program, x, width or x.width, factor)

    def _pack(self, dense: Dense) -> Matrix:
        return self._format(self._arena, dense.weight, dense.bias)
