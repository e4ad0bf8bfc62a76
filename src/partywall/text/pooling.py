"""What a checkpoint that doesn't generate is for, and how its authors meant it to be used.

sentence-transformers is the reference for each file read here. A setting that would change a result is
honoured or refused.
"""

import logging
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from partywall.checkpoint.hub import Checkpoint
from partywall.core.errors import SetupError

log = logging.getLogger(__name__)

PoolingTask = Literal["embed", "classify", "score", "late_interaction"]
Role = Literal["query", "document"]

ROBERTAS = ("roberta", "xlm-roberta")
_BARE_ENCODERS = [
    family + kind for family in ("Bert", "Roberta", "XLMRoberta") for kind in ("Model", "ForMaskedLM")
]
_OWN_CLASSES = ("sentence_transformers.", "pylate.")
_MODULES_AFTER_THE_TRANSFORMER = {
    "embed": {"Pooling", "Dense", "Normalize"},
    "late_interaction": {"Dense", "MultiVectorMask", "Normalize"},
}
_UNSUPPORTED = (
    *("processing_kwargs", "model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "truncate_dim", "keep_only_token_ids", "use_residual"),
)
_PUNCTUATION = tuple(string.punctuation)


@dataclass(frozen=True)
class Module:
    """A step after the transformer. Its weights, if it has any, are in the checkpoint's `folder`."""

    kind: str
    folder: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LateInteraction:
    query_length: int = 0  # a shorter query is expanded to this many tokens
    expansion_token: str | None = None  # by default the mask token
    attend_to_expansion: bool = False
    skipped: tuple[str, ...] = ()  # tokens of a document that get no vector


@dataclass(frozen=True)
class PoolingSettings:
    task: PoolingTask
    window: int | None  # how many positions the model has
    limit: int | None  # how many of them it was made to use
    lower_case: bool = False
    prompts: Mapping[Role | None, str] = field(default_factory=dict)
    modules: tuple[Module, ...] = ()

    # An embedding model's.
    width: int | None = None
    matryoshka: tuple[int, ...] = ()  # the other widths that a vector may be cut to

    # A classifier's.
    labels: tuple[str, ...] = ()
    probabilities: Literal["softmax", "sigmoid"] | None = None  # None for regression
    sigmoid_scores: bool = False

    late: LateInteraction = LateInteraction()


def read_pooling(checkpoint: Checkpoint) -> PoolingSettings | None:
    """None for a checkpoint that generates."""
    try:
        return _read(checkpoint)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(
            f"the settings of {checkpoint.source} are malformed ({type(error).__name__}: {error}): "
            "save it again with sentence-transformers"
        ) from None


def _read(checkpoint: Checkpoint) -> PoolingSettings | None:
    model = checkpoint.read_json("config_sentence_transformers.json")
    task = _task(checkpoint, model)
    if task is None:
        return None
    names = (f"sentence_{family}_config.json" for family in ("bert", *ROBERTAS))
    transformer: dict[str, Any] = next(filter(None, map(checkpoint.read_json, names)), {})
    _check(checkpoint, model | transformer)

    window = _window(checkpoint.text_config)
    own = transformer.get("max_seq_length") or checkpoint.read_json("tokenizer_config.json").get(
        "model_max_length"
    )
    settings = PoolingSettings(
        task, window, _least(own, window), bool(transformer.get("do_lower_case")), _prompts(model)
    )
    if task == "late_interaction" and not _is_saved_as_late(model):
        return _stanford(checkpoint, settings)
    settings = replace(settings, modules=_modules(checkpoint, task))
    if task == "late_interaction":
        return _late(checkpoint, settings, model, transformer)
    if lengths := [key for key in ("query_length", "document_length") if transformer.get(key)]:
        raise _refusal(checkpoint, f"its setting {lengths[0]}")
    return _embedder(checkpoint, settings) if task == "embed" else _classifier(checkpoint, settings, model)


def _task(checkpoint: Checkpoint, model: dict[str, Any]) -> PoolingTask | None:
    architecture = checkpoint.architecture
    if architecture.endswith("ForSequenceClassification"):
        return "score" if len(_labels(checkpoint.config)) == 1 else "classify"
    if architecture == "HF_ColBERT" or _is_saved_as_late(model):
        return "late_interaction"
    return "embed" if architecture in _BARE_ENCODERS or checkpoint.read_json("modules.json") else None


def _is_saved_as_late(model: dict[str, Any]) -> bool:
    return model.get("model_type") in ("MultiVectorEncoder", "ColBERT") or "query_prefix" in model


def _window(config: dict[str, Any]) -> int | None:
    positions: int | None = config.get("max_position_embeddings")
    if positions and config.get("model_type") in ROBERTAS:
        positions -= config.get("pad_token_id", 1) + 1  # its positions are counted from there
    return positions


def _least(own: int | None, window: int | None) -> int | None:
    # A tokenizer with no limit of its own is saved with 1e30.
    return min((int(limit) for limit in (own, window) if limit and limit < 2**31), default=None)


def _prompts(model: dict[str, Any]) -> dict[Role | None, str]:
    saved = model.get("prompts") or {}
    default = (saved[name] or "") if (name := model.get("default_prompt_name")) else ""
    document = saved.get("document") or saved.get("passage") or saved.get("corpus")
    return {None: default, "query": saved.get("query") or default, "document": document or default}


def _modules(checkpoint: Checkpoint, task: PoolingTask) -> tuple[Module, ...]:
    modules = []
    for index, entry in enumerate(checkpoint.read_json("modules.json")):
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        allowed = _MODULES_AFTER_THE_TRANSFORMER.get(task, set()) if index else {"Transformer"}
        if kind not in allowed or not entry["type"].startswith(_OWN_CLASSES):
            raise _refusal(checkpoint, f"its module {entry['type']}")
        if index:
            modules.append(Module(kind, folder, checkpoint.read_json(f"{folder}/config.json")))
            _check(checkpoint, modules[-1].config)
            if kind in ("Pooling", "Dense") and not modules[-1].config:
                raise SetupError(f"{checkpoint.source} lacks {folder}/config.json: copy the checkpoint whole")
    return tuple(modules)


def _embedder(checkpoint: Checkpoint, settings: PoolingSettings) -> PoolingSettings:
    config, modules = checkpoint.text_config, settings.modules
    if not checkpoint.read_json("modules.json"):
        log.warning("%s has no modules.json, so its vectors are means, not normalised", checkpoint.source)
        modules = (Module("Pooling"),)
    if [index for index, module in enumerate(modules) if module.kind == "Pooling"] != [0]:
        raise _refusal(
            checkpoint, "its order of modules, without one Pooling straight after the Transformer,"
        )
    widths = [module.config["out_features"] for module in modules if module.kind == "Dense"]
    width = widths[-1] if widths else config.get("hidden_size")
    any_width = range(1, width) if width and config.get("is_matryoshka") else ()
    matryoshka = tuple(config.get("matryoshka_dimensions") or any_width)
    return replace(settings, modules=modules, width=width, matryoshka=matryoshka)


def _classifier(checkpoint: Checkpoint, settings: PoolingSettings, model: dict[str, Any]) -> PoolingSettings:
    config = checkpoint.config
    labels, problem = _labels(config), config.get("problem_type")
    activation = (
        model.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if len(labels) == 1 and activation not in ("Sigmoid", "Identity"):
        raise _refusal(checkpoint, f"its activation {activation}")
    settings = replace(settings, labels=labels, sigmoid_scores=activation == "Sigmoid")
    if problem == "regression":
        return settings
    independent = len(labels) == 1 or problem == "multi_label_classification"
    return replace(settings, probabilities="sigmoid" if independent else "softmax")


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    named = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    return tuple(str(named[str(index)]) for index in range(len(named)))


def _stanford(checkpoint: Checkpoint, settings: PoolingSettings) -> PoolingSettings:
    """ColBERT as its authors save it: the projection is among the encoder's weights."""
    metadata = checkpoint.read_json("artifact.metadata")
    if metadata.get("similarity", "cosine") != "cosine":
        raise _refusal(checkpoint, f"its similarity {metadata['similarity']}")
    query = f"{metadata.get('query_token_id') or '[unused0]'} "
    document = f"{metadata.get('doc_token_id') or '[unused1]'} "
    projection = Module("Dense", config={"bias": False, "activation_function": "Identity"})
    return replace(
        settings,
        limit=_least(metadata.get("doc_maxlen") or settings.limit, settings.window),
        prompts={None: document, "query": query, "document": document},
        modules=(projection, Module("Normalize")),
        late=LateInteraction(
            query_length=int(metadata.get("query_maxlen") or 32),
            attend_to_expansion=bool(metadata.get("attend_to_mask_tokens")),
            skipped=_PUNCTUATION if metadata.get("mask_punctuation", True) else (),
        ),
    )


def _late(
    checkpoint: Checkpoint, settings: PoolingSettings, model: dict[str, Any], transformer: dict[str, Any]
) -> PoolingSettings:
    """ColBERT as sentence-transformers saves it, or as PyLate does, which leaves the last steps implied."""
    masks = [module.config for module in settings.modules if module.kind == "MultiVectorMask"]
    modules = tuple(module for module in settings.modules if module.kind != "MultiVectorMask")
    if model.get("model_type") == "MultiVectorEncoder":
        expansion = transformer.get("query_expansion") or {}
        skipped = tuple(word for mask in masks for word in mask.get("skiplist_words") or ())
    else:
        attend = model.get("attend_to_expansion_tokens", model.get("attend_to_mask_tokens"))
        expands = model.get("do_query_expansion") is not False
        expansion = {"length": model.get("query_length") or 32, "attend": attend} if expands else {}
        skipped = _PUNCTUATION if model.get("skiplist_words") is None else tuple(model["skiplist_words"])
        modules += (Module("Normalize"),)
    if not modules or modules[-1].kind != "Normalize":
        raise _refusal(checkpoint, "late interaction without a last Normalize module")
    if any(mask.get("skiplist_tasks", ["document"]) != ["document"] for mask in masks):
        raise _refusal(checkpoint, "its skiplist_tasks")
    if str(model.get("similarity_fn_name")).lower() == "meanmaxsim":
        raise _refusal(checkpoint, "its similarity meanmaxsim")

    def prompt(role: Role) -> str:
        marker: str = model.get(f"{role}_prefix") or ""
        return marker + settings.prompts[role].removeprefix(marker)

    return replace(
        settings,
        limit=_least((model | transformer).get("document_length") or settings.limit, settings.window),
        prompts={None: prompt("document"), "query": prompt("query"), "document": prompt("document")},
        modules=modules,
        late=LateInteraction(
            int(expansion.get("length", 0)), expansion.get("token"), bool(expansion.get("attend")), skipped
        ),
    )


def _check(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if config.get(key):
            raise _refusal(checkpoint, f"its setting {key}")


def _refusal(checkpoint: Checkpoint, what: str) -> SetupError:
    return SetupError(f"can't serve {checkpoint.source}: {what} is not supported. Choose another checkpoint")
