"""NomicBERT: BERT with rotary positions, a gated MLP and no biases."""

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.kernels.linear import Then
from partywall.engine.models.families.bert import Bert
from partywall.engine.models.layers import Layers
from partywall.engine.models.rope import Rope, stated_rope
from partywall.engine.models.weights import Dense, Tensors

_SWITCHED_OFF = (
    *("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved", "moe_every_n_layers"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"),
)


class NomicBert(Bert):
    defaults = Bert.defaults | {
        "rope_theta": 1000.0,
        "max_position_embeddings": 2048,
        "max_trained_positions": 2048,
    }
    spellings = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "layer_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
    }
    only = dict.fromkeys(_SWITCHED_OFF, False) | {
        "hidden_act": "silu",
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1,
        "rotary_emb_scale_base": None,
        "scale_attn_weights": True,
    }
    has_own_code = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = self.settings
        if settings.get("rotary_scaling_factor"):
            self.default_window = settings.size("max_trained_positions")
        self.positions = None
        self._rope = Rope(settings, stated_rope(settings), dims=self.shape.head_dim, theta_key="rope_theta")

    def take_embedding_norm(self, tensors: Tensors) -> Dense:
        return tensors.norm("emb_ln", self.shape.hidden)

    def add_layer(self, layers: Layers, index: int) -> None:
        shape, block = self.shape, layers.tensors.under(f"encoder.layers.{index}")

        layers.project(layers.x, block.dense("attn.Wqkv", 3 * shape.queries, shape.hidden, bias=False))
        layers.rotate(self._rope)
        layers.add(layers.attend(), block.dense("attn.out_proj", shape.hidden, shape.queries, bias=False))
        layers.layer_norm(block.norm("norm1", shape.hidden), in_place=True)

        up, gate = (block.dense(f"mlp.fc1{n}", shape.intermediate, shape.hidden, bias=False) for n in (1, 2))
        gated = layers.gated(layers.x, gate, up, Then.SWIGLU)
        layers.add(gated, block.dense("mlp.fc2", shape.hidden, shape.intermediate, bias=False))
        layers.layer_norm(block.norm("norm2", shape.hidden), in_place=True)
