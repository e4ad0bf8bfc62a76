"""The model families, one to a file."""

from partywall.checkpoint.hub import Checkpoint
from partywall.engine.models.families.bert import Bert
from partywall.engine.models.families.distilbert import DistilBert
from partywall.engine.models.families.gemma3 import Gemma3
from partywall.engine.models.families.granite import DenseGranite4, Granite
from partywall.engine.models.families.llama import Llama
from partywall.engine.models.families.mistral import Mistral
from partywall.engine.models.families.modernbert import ModernBert
from partywall.engine.models.families.mpnet import MPNet
from partywall.engine.models.families.nomic_bert import NomicBert
from partywall.engine.models.families.phi3 import Phi3
from partywall.engine.models.families.qwen import Qwen2, Qwen3
from partywall.engine.models.families.roberta import Roberta
from partywall.engine.models.families.smollm3 import SmolLM3
from partywall.engine.models.family import Family
from partywall.engine.models.weights import unsupported

# By the `model_type` of config.json, which is also how the name of an architecture begins.
FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "gemma3_text": Gemma3,
    "granite": Granite,
    "granitemoehybrid": DenseGranite4,
    "llama": Llama,
    "mistral": Mistral,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "nomic_bert": NomicBert,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "roberta": Roberta,
    "smollm3": SmolLM3,
    "xlm-roberta": Roberta,
}


def read_family(checkpoint: Checkpoint, *, needs_logits: bool = False) -> Family:
    """Needs only the checkpoint's small files."""
    kind = FAMILIES.get(str(checkpoint.config.get("model_type")))
    if needs_logits:  # a variant often keeps the model_type of the model that it came from
        stem = checkpoint.architecture.removesuffix("ForCausalLM").lower()
        kind = FAMILIES.get(stem) or FAMILIES.get(f"{stem}_text")
    if kind is None:
        raise unsupported(checkpoint, f"its architecture is {checkpoint.architecture}")
    try:
        family = kind(checkpoint)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise unsupported(
            checkpoint, f"its config.json is malformed ({type(error).__name__}: {error})"
        ) from None
    if needs_logits and not family.is_causal:
        raise unsupported(checkpoint, f"its {checkpoint.architecture} attends in both directions")
    return family
