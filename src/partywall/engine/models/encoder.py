"""A network of any family under a pooling head: it reads whole inputs, and keeps nothing of them."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from partywall.core.partition import pages_for
from partywall.core.vectors import Floats
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.paged import PAGE_TOKENS, KVLayout, KVPages, RowLayout
from partywall.engine.kernels.program import Team
from partywall.engine.models.family import Family
from partywall.engine.models.layers import Layers
from partywall.engine.models.network import Chunk, Network
from partywall.engine.models.settings import Shape
from partywall.engine.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Passage:
    """One whole input, without pads."""

    ids: Sequence[int]
    segment_ids: Sequence[int]
    visible: int  # how many of the first tokens are attended to
    outputs: range  # the tokens whose states are wanted


class Encoder:
    def __init__(
        self,
        family: Family,
        weights: Weights,
        team: Team,
        *,
        max_rows: int,
        max_len: int,
        weight_format: type[Matrix],
    ) -> None:
        self._is_causal = family.is_causal
        self._kv = KVPages(_kv_layout(family.shape, weight_format), max_rows)
        self._network = Network(
            family,
            weights,
            self._kv,
            RowLayout(max_rows, max_rows),
            team,
            max_len=max_len,
            weight_format=weight_format,
        )

    @staticmethod
    def row_bytes(shape: Shape, weight_format: type[Matrix]) -> int:
        """About what a batch takes for each of its tokens, however long its inputs are."""
        return Layers.row_bytes(shape) + _kv_layout(shape, weight_format).token_bytes

    def forward(self, passages: Sequence[Passage]) -> list[Floats | None]:
        """Each one's last states, valid until the next call, or None if its values are not finite."""
        with self._on_pages(passages) as chunks:
            return self._network.forward(chunks)

    def forward_in_steps(self, passage: Passage) -> Generator[None, None, Floats | None]:
        with self._on_pages([passage]) as chunks:
            (states,) = yield from self._network.forward_in_steps(chunks)
            return states

    @contextmanager
    def _on_pages(self, passages: Sequence[Passage]) -> Iterator[list[Chunk]]:
        chunks, pages = [], range(0)
        for passage in passages:
            pages = range(pages.stop, pages.stop + pages_for(len(passage.ids), PAGE_TOKENS))
            visible = None if self._is_causal else passage.visible
            chunks.append(Chunk(passage.ids, 0, pages, passage.outputs, visible, passage.segment_ids))
        try:
            yield chunks
        finally:
            self._kv.memory[: pages.stop] = 0


def _kv_layout(shape: Shape, weight_format: type[Matrix]) -> KVLayout:
    """Keys and values don't outlive their layer, so there are pages for one."""
    is_quantized = weight_format.bits is not None
    return KVLayout(
        1, shape.heads, shape.kv_heads, shape.head_dim, "int16" if is_quantized else "float32", is_quantized
    )
