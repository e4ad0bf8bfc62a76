"""Phi-3, Phi-4 and Phi-4-mini: Mistral with fused tensors, LongRoPE, and heads rotated only in part."""

from partywall.engine.models.families.llama import Llama
from partywall.engine.models.families.mistral import Mistral
from partywall.engine.models.rope import ORIGINAL, Rope, stated_rope
from partywall.engine.models.weights import Dense, Tensors

_OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


class Phi3(Mistral):
    defaults = Llama.defaults | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, ORIGINAL: 4096}
    only = {"hidden_act": "silu", "is_causal": True}
    has_own_code = True

    def read_rope(self) -> Rope:
        settings, stated = self.settings, stated_rope(self.settings)
        part = stated.pop("partial_rotary_factor", None) or settings.number("partial_rotary_factor")
        if not 0 < part <= 1:
            raise settings.refusal(f"it sets partial_rotary_factor to {part}")
        if stated.get("rope_type", stated.get("type")) in _OLDER_NAMES_OF_LONGROPE:
            stated["rope_type"] = "longrope"
        stated.pop(ORIGINAL, None)  # as in Transformers, the config's own wins
        return Rope(settings, stated, dims=int(self.shape.head_dim * part), theta_key="rope_theta")

    def take_qkv(self, attention: Tensors) -> Dense:
        return attention.dense("qkv_proj", sum(self.shape.qkv_widths), self.shape.hidden, bias=False)

    def take_mlp(self, block: Tensors) -> tuple[Dense, Dense, Dense]:
        hidden, intermediate = self.shape.hidden, self.shape.intermediate
        gate, up = block.dense("mlp.gate_up_proj", 2 * intermediate, hidden, bias=False).halves()
        return gate, up, block.dense("mlp.down_proj", hidden, intermediate, bias=False)
