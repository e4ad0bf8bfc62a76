"""What a checkpoint that doesn't generate is for, and how its authors meant it to be used.

sentence-transformers is the reference for each file read here. A setting that would change a result is
honoured or refused.
"""

import logging
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from partywall.checkpoint.hub import Checkpoint
from partywall.config.models import ModelConfig
from partywall.core.errors import SetupError
from partywall.text.template_files import read_templates

log = logging.getLogger(__name__)

PoolingTask = Literal["embed", "classify", "score", "late_interaction"]
Role = Literal["query", "document"]

_BARE_ENCODER = re.compile(r"\w*(ForMaskedLM|(Bert|Roberta|MPNet)Model)")
_COUNTED_FROM_THE_PAD = ("roberta", "xlm-roberta", "mpnet")  # their positions
_OWN_CLASSES = ("sentence_transformers.", "pylate.")
_MODULES_AFTER_THE_TRANSFORMER = {
    "embed": {"Pooling", "Dense", "Normalize"},
    "late_interaction": {"Dense", "MultiVectorMask", "Normalize"},
    "score": {"LogitScore"},
}
_UNSUPPORTED = (
    *("processing_kwargs", "model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "truncate_dim", "keep_only_token_ids", "use_residual"),
)
_OLDER_POOLING_FLAGS = {  # in the order of their results
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PUNCTUATION = tuple(string.punctuation)


@dataclass(frozen=True)
class Module:
    """A step after the transformer. Its weights, if it has any, are in the checkpoint's `folder`."""

    kind: str
    folder: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pooling_modes(self) -> list[str]:
        flagged = [mode for flag, mode in _OLDER_POOLING_FLAGS.items() if self.config.get(flag)]
        modes = self.config.get("pooling_mode") or flagged or "mean"
        return [modes] if isinstance(modes, str) else list(map(str, modes))


@dataclass(frozen=True)
class MessageTemplate:
    """Of a model whose inputs go through its chat template."""

    source: str
    is_structured: bool  # a message's content is a list of parts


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
    named_prompts: Mapping[str, str] = field(default_factory=dict)
    template: MessageTemplate | None = None
    modules: tuple[Module, ...] = ()

    # An embedding model's.
    width: int | None = None
    matryoshka: tuple[int, ...] = ()  # the other widths that a vector may be cut to

    # A classifier's.
    labels: tuple[str, ...] = ()
    probabilities: Literal["softmax", "sigmoid"] | None = None  # None for regression
    sigmoid_scores: bool = False

    late: LateInteraction = LateInteraction()

    @property
    def scores_by_logits(self) -> bool:
        """Whether it is a language model that answers yes or no."""
        return any(module.kind == "LogitScore" for module in self.modules)


def read_pooling(checkpoint: Checkpoint, config: ModelConfig) -> PoolingSettings | None:
    """None for a checkpoint that generates. `config` adds what the checkpoint leaves unsaid."""
    try:
        return _read(checkpoint, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(
            f"the settings of {checkpoint.source} are malformed ({type(error).__name__}: {error}): "
            "save it again with sentence-transformers"
        ) from None


def _read(checkpoint: Checkpoint, config: ModelConfig) -> PoolingSettings | None:
    model = checkpoint.read_json("config_sentence_transformers.json")
    task = _task(checkpoint, model)
    if task is None:
        return None
    names = (f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta"))
    transformer: dict[str, Any] = next(filter(None, map(checkpoint.read_json, names)), {})
    _check(checkpoint, model | transformer)

    window = _window(checkpoint.text_config)
    own = transformer.get("max_seq_length") or checkpoint.read_json("tokenizer_config.json").get(
        "model_max_length"
    )
    named = {name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()} | config.prompts
    if config.default_prompt_name and config.default_prompt_name not in named:
        raise SetupError(
            f"{config.name}: its default_prompt_name is none of its prompts: add it under `prompts`"
        )
    settings = PoolingSettings(
        task=task,
        window=window,
        limit=_least(own, window),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=_role_prompts(named, config.default_prompt_name or model.get("default_prompt_name")),
        named_prompts={} if task == "late_interaction" else named,
        template=_template(checkpoint, transformer, task),
    )
    if task == "late_interaction" and not _is_saved_as_late(model):
        return _stanford(checkpoint, settings)
    settings = replace(settings, modules=_modules(checkpoint, task))
    if task == "late_interaction":
        return _late(checkpoint, settings, model, transformer)
    if lengths := [key for key in ("query_length", "document_length") if transformer.get(key)]:
        raise _refusal(checkpoint, f"its setting {lengths[0]}")
    if task == "embed":
        return _embedder(checkpoint, settings, config)
    return _classifier(checkpoint, settings, model)


def _task(checkpoint: Checkpoint, model: dict[str, Any]) -> PoolingTask | None:
    architecture = checkpoint.architecture
    if architecture.endswith("ForSequenceClassification"):
        return "score" if len(_labels(checkpoint.config)) == 1 else "classify"
    if architecture == "HF_ColBERT" or _is_saved_as_late(model):
        return "late_interaction"
    modules = checkpoint.read_json("modules.json")
    if any(entry["type"].endswith(".LogitScore") for entry in modules):
        return "score"
    return "embed" if modules or _BARE_ENCODER.fullmatch(architecture) else None


def _is_saved_as_late(model: dict[str, Any]) -> bool:
    return model.get("model_type") in ("MultiVectorEncoder", "ColBERT") or "query_prefix" in model


def _window(config: dict[str, Any]) -> int | None:
    positions: int | None = config.get("max_position_embeddings")
    if positions and config.get("model_type") in _COUNTED_FROM_THE_PAD:
        positions -= config.get("pad_token_id", 1) + 1
    return positions


def _least(own: int | None, window: int | None) -> int | None:
    # A tokenizer with no limit of its own is saved with 1e30.
    return min((int(limit) for limit in (own, window) if limit and limit < 2**31), default=None)


def _role_prompts(named: Mapping[str, str], default_name: str | None) -> dict[Role | None, str]:
    default = named[default_name] if default_name else ""
    document = named.get("document") or named.get("passage") or named.get("corpus")
    return {None: default, "query": named.get("query") or default, "document": document or default}


def _template(
    checkpoint: Checkpoint, transformer: dict[str, Any], task: PoolingTask
) -> MessageTemplate | None:
    """Embedders have the chat template of the model that they came from, and most don't use it."""
    message = transformer.get("modality_config", {}).get("message")
    if message is None:
        return None
    if task == "late_interaction":
        raise _refusal(checkpoint, "late interaction through a chat template")
    source = read_templates(checkpoint, checkpoint.read_json("tokenizer_config.json")).get("default")
    if not source:
        raise SetupError(f"{checkpoint.source} lacks its chat template: copy the checkpoint whole")
    return MessageTemplate(source, is_structured=message.get("format") == "structured")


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
            if kind in ("Pooling", "Dense", "LogitScore") and not modules[-1].config:
                raise SetupError(f"{checkpoint.source} lacks {folder}/config.json: copy the checkpoint whole")
    return tuple(modules)


def _embedder(checkpoint: Checkpoint, settings: PoolingSettings, served: ModelConfig) -> PoolingSettings:
    config, modules = checkpoint.text_config, settings.modules
    if not checkpoint.read_json("modules.json"):
        log.warning("%s has no modules.json, so its vectors are means, not normalised", checkpoint.source)
        modules = (Module("Pooling"),)
    if [index for index, module in enumerate(modules) if module.kind == "Pooling"] != [0]:
        raise _refusal(
            checkpoint, "its order of modules, without one Pooling straight after the Transformer,"
        )
    widths = [module.config["out_features"] for module in modules if module.kind == "Dense"]
    hidden = config.get("hidden_size") or config.get("dim") or config.get("n_embd")
    width = widths[-1] if widths else hidden and hidden * len(modules[0].pooling_modes)
    if width and max(served.matryoshka_dimensions, default=0) > width:
        raise SetupError(f"{served.name}: matryoshka_dimensions must be at most {width}, its vectors' width")
    any_width = range(1, width) if width and config.get("is_matryoshka") else ()
    matryoshka = tuple(served.matryoshka_dimensions or config.get("matryoshka_dimensions") or any_width)
    return replace(settings, modules=modules, width=width, matryoshka=matryoshka)


def _classifier(checkpoint: Checkpoint, settings: PoolingSettings, model: dict[str, Any]) -> PoolingSettings:
    config = checkpoint.config
    if len(settings.modules) > 1:
        raise _refusal(checkpoint, "more than one LogitScore module")
    labels = ("LABEL_0",) if settings.scores_by_logits else _labels(config)
    problem = config.get("problem_type")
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
