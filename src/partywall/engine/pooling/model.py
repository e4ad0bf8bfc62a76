"""A whole pooling model: from a job's input to a passage to encode, and from its states to a result."""

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError
from partywall.core.jobs import Pooling
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.program import Team
from partywall.engine.models.encoder import Encoder, Floats, Passage
from partywall.engine.models.encoder_config import EncoderConfig
from partywall.engine.models.weights import Weights
from partywall.engine.pooling.head import Head
from partywall.text.pooling import PoolingSettings
from partywall.text.tokenizer import Tokenizer

# Buffers, and heads from pre-training that no pooling task runs.
_UNUSED_TENSORS = (
    "*embeddings.position_ids",
    "*embeddings.token_type_ids",
    "*pooler.dense.*",
    "cls.*",
    "lm_head.*",
)


class PoolingModel:
    def __init__(
        self, checkpoint: Checkpoint, config: EncoderConfig, settings: PoolingSettings, weights: Weights,
        tokenizer: Tokenizer, team: Team, *, max_rows: int, weight_format: type[Matrix],
    ) -> None:  # fmt: skip
        self._is_late, self._late = settings.task == "late_interaction", settings.late
        self._skipped = frozenset(map(tokenizer.token_id, settings.late.skipped))
        self._expansion = _expansion(checkpoint, settings, tokenizer)
        self.encoder = Encoder(config, weights, team, max_rows=max_rows, weight_format=weight_format)
        self._head = Head(checkpoint, settings, weights, team, prefix=self.encoder.prefix, max_rows=max_rows)
        weights.finish(*_UNUSED_TENSORS)

    def passage(self, job: Pooling, index: int) -> Passage:
        tokens = job.inputs[index]
        if not all(tokens.mask):
            tokens = tokens.select(tokens.mask)
        ids, segment_ids = tokens.ids, tokens.segment_ids
        if index in job.queries:
            expansion = self._expansion[len(ids) :]
            ids, segment_ids = ids + expansion, segment_ids + (0,) * len(expansion)
        visible = len(ids) if self._late.attend_to_expansion else len(tokens)
        first_only = self._head.first_token_only and job.task != "token_embed"
        return Passage(ids, segment_ids, visible, outputs=1 if first_only else len(ids))

    def result(self, job: Pooling, index: int, passage: Passage, states: Floats) -> Floats:
        """A copy, which outlives `states`. For `maxsim`, the vectors that are yet to be compared."""
        if not self._is_late:
            return states.copy() if job.task == "token_embed" else self._head(states)[0]
        vectors = self._head(states)
        if index not in job.queries:
            vectors = vectors.compress([token not in self._skipped for token in passage.ids], axis=0)
        return vectors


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
