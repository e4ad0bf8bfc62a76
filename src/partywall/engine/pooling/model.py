"""A whole pooling model: from a job's input to a passage to encode, and from its states to a result."""

import numpy as np

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError
from partywall.core.jobs import Pooling
from partywall.core.vectors import Floats
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.program import Team
from partywall.engine.models.encoder import Encoder, Passage
from partywall.engine.models.family import Family
from partywall.engine.models.head import Head
from partywall.engine.models.weights import Weights
from partywall.engine.pooling.modules import add_modules
from partywall.text.pooling import PoolingSettings
from partywall.text.tokenizer import Tokenizer


class PoolingModel:
    def __init__(
        self,
        family: Family,
        settings: PoolingSettings,
        weights: Weights,
        tokenizer: Tokenizer,
        team: Team,
        *,
        max_rows: int,
        max_len: int,
        weight_format: type[Matrix],
    ) -> None:
        self._is_late, self._late = settings.task == "late_interaction", settings.late
        self._skipped = frozenset(map(tokenizer.token_id, settings.late.skipped))
        self._expansion = _expansion(family.settings.checkpoint, settings, tokenizer)
        self.encoder = Encoder(
            family, weights, team, max_rows=max_rows, max_len=max_len, weight_format=weight_format
        )
        self._head = Head(family.shape.hidden, team, max_rows)
        add_modules(self._head, family, settings, weights)
        weights.finish(*family.unused, "lm_head.*")

    def passage(self, job: Pooling, index: int) -> Passage:
        tokens = job.inputs[index]
        if not all(tokens.mask):
            tokens = tokens.select(tokens.mask)
        ids, segment_ids = tokens.ids, tokens.segment_ids
        if index in job.queries:
            expansion = self._expansion[len(ids) :]
            ids, segment_ids = ids + expansion, segment_ids + (0,) * len(expansion)
        visible = len(ids) if self._late.attend_to_expansion else len(tokens)
        tokens_read = slice(None) if job.task == "token_embed" else self._head.tokens
        return Passage(ids, segment_ids, visible, outputs=range(len(ids))[tokens_read])

    def result(self, job: Pooling, index: int, passage: Passage, states: Floats) -> Floats:
        """A copy, which outlives `states`. For `maxsim`, the vectors that are yet to be compared."""
        if not self._is_late:
            return states.copy() if job.task == "token_embed" else self._head(states)[0]
        vectors = self._head(states)
        if index not in job.queries:
            vectors = vectors.compress([token not in self._skipped for token in passage.ids], axis=0)
        return vectors


def maxsim(query: Floats, document: Floats) -> Floats:
    """The sum, over the query's tokens, of each one's best match in the document."""
    best = np.einsum("qw,dw->qd", query, document).max(axis=1)
    return np.array([best.sum()], np.float32)


def _expansion(checkpoint: Checkpoint, settings: PoolingSettings, tokenizer: Tokenizer) -> tuple[int, ...]:
    """A query of nothing but expansion tokens."""
    late = settings.late
    if not late.query_length:
        return ()
    token = late.expansion_token or tokenizer.named_tokens.get("mask_token", "a mask token")
    if (token_id := tokenizer.token_id(token)) is None:
        raise SetupError(f"{checkpoint.source} expands queries, and its tokenizer lacks {token}")
    if settings.window and late.query_length > settings.window:
        raise SetupError(f"{checkpoint.source} expands queries beyond its window of {settings.window} tokens")
    return (token_id,) * late.query_length
