"""DistilBERT: BERT without segments, under other names."""

from partywall.engine.models.families.bert import Bert, LayerNames
from partywall.engine.models.head import Head
from partywall.engine.models.weights import Tensors


class DistilBert(Bert):
    defaults = {"layer_norm_eps": 1e-12}
    spellings = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    }
    only = {"activation": "gelu", "layer_norm_eps": 1e-12, "pruned_heads": {}}
    unused = ("*embeddings.position_ids", "vocab_*")
    names = LayerNames(
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )

    def add_classifier(self, head: Head, tensors: Tensors, labels: int) -> None:
        head.pool("cls")
        head.dense(tensors.root.dense("pre_classifier", head.width, head.width), "relu")
        head.dense(tensors.root.dense("classifier", labels, head.width))
