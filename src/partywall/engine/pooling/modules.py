"""Builds a head from a classifier's weights, or from the modules of sentence-transformers."""

import numpy as np

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError
from partywall.engine.models.families import read_family
from partywall.engine.models.family import Family
from partywall.engine.models.head import POOLING_MODES, Head
from partywall.engine.models.weights import Dense, Tensors, Weights, unsupported
from partywall.text.pooling import Module, PoolingSettings

_DENSE_ACTIVATIONS = ("Tanh", "Identity")


def read_pooling_family(
    checkpoint: Checkpoint, settings: PoolingSettings, max_model_len: int | None
) -> Family:
    """Refuses a network or a head that can't be run. Needs only the checkpoint's small files."""
    family = read_family(checkpoint, needs_logits=settings.scores_by_logits)
    is_classifier = settings.labels and not settings.scores_by_logits
    if is_classifier and type(family).add_classifier is Family.add_classifier:
        raise unsupported(checkpoint, f"its architecture is {checkpoint.architecture}")
    if (most := family.default_window) and (max_model_len or settings.limit or 0) > most:
        raise SetupError(
            f"past {most} tokens, the RoPE of {checkpoint.source} changes with each input's length, which "
            f"the embedded engine doesn't do: set max_model_len to at most {most}"
        )
    if settings.late.query_length and family.is_causal and not settings.late.attend_to_expansion:
        raise unsupported(checkpoint, "it is causal, and doesn't attend to its query expansion")
    for module in settings.modules:
        if problem := _problem(module, settings, family):
            raise unsupported(checkpoint, problem)
    return family


def add_modules(head: Head, family: Family, settings: PoolingSettings, weights: Weights) -> None:
    tensors = weights.beside(family.words)
    if settings.labels and not settings.scores_by_logits:
        family.add_classifier(head, tensors, len(settings.labels))
    for module in settings.modules:
        if module.kind == "Pooling":
            head.pool(*module.pooling_modes)
        elif module.kind == "Normalize":
            head.normalize()
        elif module.kind == "LogitScore":
            _add_logit_score(head, family, module, tensors)
        elif module.folder:
            own_weights = Weights(family.settings.checkpoint, module.folder)
            _add_dense(head, module, own_weights)
            own_weights.finish()
        else:
            _add_dense(head, module, weights)


def _problem(module: Module, settings: PoolingSettings, family: Family) -> str | None:
    config = module.config
    reads = "token_embeddings" if settings.task == "late_interaction" else "sentence_embedding"
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "causal_logits" if module.kind == "LogitScore" else reads):
            return f"its {module.kind} module sets {key} to {config[key]}"
    if module.kind == "Pooling":
        if unknown := [mode for mode in module.pooling_modes if mode not in POOLING_MODES]:
            return f"its pooling mode is {unknown[0]}"
        if not config.get("include_prompt", True) and any(settings.named_prompts.values()):
            return "it has prompts, and its Pooling module sets include_prompt to false"
    if module.kind == "Dense" and _activation(module) not in _DENSE_ACTIVATIONS:
        return f"the activation of its Dense module is {_activation(module)}"
    if module.kind == "LogitScore" and any(n not in range(family.shape.vocab_size) for n in _answers(module)):
        return "the tokens of its LogitScore module are not in its vocabulary"
    return None


def _add_dense(head: Head, module: Module, weights: Weights) -> None:
    outputs = module.config.get("out_features") or weights.shape("linear.weight")[0]
    dense = Tensors(weights).dense("linear", outputs, head.width, bias=module.config.get("bias", True))
    head.dense(dense, _activation(module).lower())


def _add_logit_score(head: Head, family: Family, module: Module, tensors: Tensors) -> None:
    """The last token's logit for "yes", less that for "no": one row of weights, and no vocabulary."""
    rows = family.output_rows(tensors, _answers(module))
    head.pool("lasttoken")
    head.dense(Dense(rows[:1] - rows[1:].sum(axis=0), np.zeros(1, np.float32)))


def _activation(module: Module) -> str:
    return str(module.config.get("activation_function", "Tanh")).rpartition(".")[2]


def _answers(module: Module) -> list[int]:
    yes, no = module.config.get("true_token_id", -1), module.config.get("false_token_id")
    return [yes] if no is None else [yes, no]
