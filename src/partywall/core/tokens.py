"""Tokenized input: parallel arrays that are only ever cut and padded together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Self, TypeVar

ItemT = TypeVar("ItemT")

FRAME = -1
"""The part of a token that the tokenizer put around the text, such as [CLS], [SEP] or a pad."""


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: tuple[int, ...] = field(repr=False)
    segment_ids: tuple[int, ...] = field(repr=False)
    mask: tuple[int, ...] = field(repr=False)  # 0 for a pad
    offsets: tuple[tuple[int, int], ...] = field(repr=False)  # characters of the source text
    parts: tuple[int, ...] = field(repr=False)  # 0: the first text, 1: the second, or FRAME

    def __post_init__(self) -> None:
        if (
            len({len(self.ids), len(self.segment_ids), len(self.mask), len(self.offsets), len(self.parts)})
            != 1
        ):
            raise ValueError("the arrays of Tokens differ in length")

    @classmethod
    def from_ids(cls, ids: Sequence[int], segment_ids: Sequence[int] | None = None) -> Self:
        """Ids as a caller gave them: one text with no frame, so a cut slices them."""
        count = len(ids)
        segments = (0,) * count if segment_ids is None else tuple(segment_ids)
        return cls(tuple(ids), segments, (1,) * count, ((0, 0),) * count, (0,) * count)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def billed(self) -> int:
        """How many tokens are not pads."""
        return sum(self.mask)

    def select(self, keep: Sequence[int]) -> Self:
        """The tokens at which `keep` is true."""
        return type(self)(
            tuple(compress(self.ids, keep)),
            tuple(compress(self.segment_ids, keep)),
            tuple(compress(self.mask, keep)),
            tuple(compress(self.offsets, keep)),
            tuple(compress(self.parts, keep)),
        )

    def padded(self, length: int, pad_id: int) -> Self:
        count = max(0, length - len(self))
        return type(self)(
            self.ids + (pad_id,) * count,
            self.segment_ids + (0,) * count,
            self.mask + (0,) * count,
            self.offsets + ((0, 0),) * count,
            self.parts + (FRAME,) * count,
        )

    def with_frame_token(self, index: int, token_id: int) -> Self:
        def insert(values: tuple[ItemT, ...], value: ItemT) -> tuple[ItemT, ...]:
            return (*values[:index], value, *values[index:])

        return type(self)(
            insert(self.ids, token_id),
            insert(self.segment_ids, 0),
            insert(self.mask, 1),
            insert(self.offsets, (0, 0)),
            insert(self.parts, FRAME),
        )
