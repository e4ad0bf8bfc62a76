"""Holds sequences to a constraint, with llguidance. Only the table of the vocabulary outlives a request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from partywall.core.jobs import Constraint
from partywall.text.schemas import unusable
from partywall.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", eos_ids: list[int], param: str) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._param = param

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        """Which tokens can't come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
        self._check()
        forbidden: NDArray[np.bool_] = mask[:-1]
        forbidden[self._eos_ids] = mask[-1]
        if forbidden.all():
            raise unusable("this model has no token that continues it", self._param)
        return forbidden

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        """A failed matcher allows only the end, which would pass half a value off as a whole one."""
        if self._matcher.is_error():
            from partywall.text.grammar import failure

            raise unusable(failure(self._matcher) or "", self._param)


class Guidance:
    """Imports llguidance and builds the table at first use, so that neither delays the start."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._thread = ThreadPoolExecutor(1, "partywall-grammar")

    async def guides(self, constraint: Constraint, count: int) -> list[Guide]:
        return await asyncio.wrap_future(self._thread.submit(self._compile, constraint, count))

    def _compile(self, constraint: Constraint, count: int) -> list[Guide]:
        from partywall.text.grammar import matcher_for

        matcher = matcher_for(constraint, self._tokenizer)
        first = Guide(matcher, self._eos_ids, constraint.param)
        first.forbidden()  # fails here if it is going to, and spares the engine the dearest mask
        return [
            first,
            *(Guide(matcher.deep_copy(), self._eos_ids, constraint.param) for _ in range(count - 1)),
        ]

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        visible = [self._vocabulary.visible(token) for token in range(self._vocab_size)]
        for token in self._eos_ids:
            visible[token] = b""
        return LLTokenizer(TokenizerWrapper(_Table(visible)))


class _Table:
    """The bytes that each token adds to a reply. One token more stands for all that end it."""

    bos_token_id = None

    def __init__(self, visible: list[bytes]) -> None:
        self.tokens = [*visible, b"<end>"]
        self.eos_token_id = len(visible)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks for an encoder, and needs one only for forcing, which is off."""
        return []
