"""A network that generates: its keys and values stay in the pool's pages, and its results are logits."""

from typing import Literal

from partywall.core.partition import pages_for
from partywall.engine.kernels.matrix import Matrix
from partywall.engine.kernels.paged import PAGE_TOKENS, KVLayout, KVPages, RowLayout
from partywall.engine.kernels.program import Team
from partywall.engine.models.family import Family
from partywall.engine.models.network import Network
from partywall.engine.models.settings import Shape
from partywall.engine.models.weights import Weights


def kv_layout(shape: Shape, dtype: Literal["int16", "float32"], *, is_quantized: bool = False) -> KVLayout:
    return KVLayout(shape.layers, shape.heads, shape.kv_heads, shape.head_dim, dtype, is_quantized)


def build_decoder(
    family: Family,
    weights: Weights,
    kv: KVPages,
    team: Team,
    *,
    max_rows: int,
    max_len: int,
    weight_format: type[Matrix],
) -> Network:
    placement = RowLayout(max_rows, max_rows * pages_for(max_len, PAGE_TOKENS))
    network = Network(
        family, weights, kv, placement, team, max_len=max_len, weight_format=weight_format, logits=True
    )
    weights.finish(*family.unused)
    return network
