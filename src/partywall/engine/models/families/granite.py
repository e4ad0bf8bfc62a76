"""Granite: Llama with four constant factors. Granite 4 runs where it has neither Mamba layers nor experts."""

from dataclasses import replace

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.llama import Llama
from partywall.engine.models.weights import Dense, Tensors

_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class Granite(Llama):
    defaults = Llama.defaults | dict.fromkeys(_FACTORS, 1.0)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.embedding_factor = self.settings.number("embedding_multiplier")
        self.score_scale = self.settings.number("attention_multiplier")
        self.residual_factor = self.settings.number("residual_multiplier")
        self.logit_factor = 1 / self.settings.number("logits_scaling")


class DenseGranite4(Granite):
    defaults = Granite.defaults | {"num_local_experts": 8, "shared_intermediate_size": 1024}
    only = Granite.only | {"num_local_experts": 0, "normalization_function": "rmsnorm"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings.one_of("position_embedding_type", ["rope"])
        self.shape = replace(self.shape, intermediate=self.settings.size("shared_intermediate_size"))

    def read_windows(self) -> list[int | None]:
        if self.settings.get("layer_types") is None:
            raise self.settings.refusal("it has no layer_types, so all its layers are Mamba")
        return [None for _ in self.settings.layer_types(known=["attention", "full_attention"])]

    def take_mlp(self, block: Tensors) -> tuple[Dense, Dense, Dense]:
        hidden, intermediate = self.shape.hidden, self.shape.intermediate
        gate, up = block.dense("shared_mlp.input_linear", 2 * intermediate, hidden, bias=False).halves()
        return gate, up, block.dense("shared_mlp.output_linear", hidden, intermediate, bias=False)
