"""RoBERTa and XLM-RoBERTa: BERT without segments, whose positions are counted from the pad token's id."""

import numpy as np
from numpy.typing import NDArray

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.bert import Bert
from partywall.engine.models.family import TokenRows
from partywall.engine.models.head import Head
from partywall.engine.models.weights import Tensors


class Roberta(Bert):
    defaults = Bert.defaults | {"pad_token_id": 1}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.reads_segments = False
        self.pad_id = int(self.settings.number("pad_token_id"))

    def position_ids(self, tokens: TokenRows) -> NDArray[np.integer]:
        """A pad among ids that a caller gave takes no position."""
        counts = tokens.ids != self.pad_id
        so_far = np.cumsum(counts)
        before_its_input = (so_far - counts)[np.arange(len(counts)) - tokens.positions]
        ids: NDArray[np.integer] = (so_far - before_its_input) * counts + self.pad_id
        return ids

    def add_classifier(self, head: Head, tensors: Tensors, labels: int) -> None:
        head.pool("cls")
        head.dense(tensors.root.dense("classifier.dense", head.width, head.width), "tanh")
        head.dense(tensors.root.dense("classifier.out_proj", labels, head.width))
