"""Reads a model's checkpoint, tokenizer and template, if it has any, and has a backend opened for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from partywall.checkpoint.hub import Checkpoint, find_checkpoint
from partywall.config.models import ModelConfig
from partywall.config.provider import ProviderConfig
from partywall.core.admission import Capacity
from partywall.core.backend import ChatProvider, EmbeddingProvider, Generator, Pooler
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.serving.catalog import (
    HostedChat,
    HostedEmbedder,
    ServedGenerator,
    ServedModel,
    ServedPooler,
    Task,
)
from partywall.serving.prefixes.room import check_file
from partywall.text.pooling import PoolingSettings, PoolingTask, read_pooling
from partywall.text.prefixes import DeclaredPrefix, message_prefix
from partywall.text.roles import RoleTokenizer
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer

MAX_WINDOW = 2**24  # tokens, for a model whose replicas decide

_GENERATION_ONLY = {
    *("default_max_tokens", "reply_format", "shared_prefixes", "pinned_tokens"),
    *("kv_cache_tokens", "kv_cache_dtype", "eviction", "working_share"),
}
_POOLING_ONLY: dict[str, Sequence[PoolingTask]] = {
    "prompts": ["embed", "classify", "score"],
    "default_prompt_name": ["embed", "classify", "score"],
    "matryoshka_dimensions": ["embed"],
}


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """What every backend is opened with."""

    config: ModelConfig
    checkpoint: Checkpoint
    capacity: Capacity
    tokenizer: Tokenizer


class BackendOpener(Protocol):
    """Serving knows backends only by their contracts. The server says which ones there are."""

    def check_embedded(
        self, config: ModelConfig, checkpoint: Checkpoint, pooling: PoolingSettings | None
    ) -> None:
        """Refuse what the embedded engine can't run, from the checkpoint's small files alone."""

    def generator(
        self, files: ModelFiles, eos_ids: frozenset[int], prefixes: Sequence[SharedPrefix]
    ) -> Generator: ...

    def pooler(self, files: ModelFiles, settings: PoolingSettings) -> Pooler: ...

    def provider(self, config: ModelConfig) -> ChatProvider | EmbeddingProvider: ...


def load_model(config: ModelConfig, backends: BackendOpener, *, weights: bool = True) -> ServedModel:
    if config.provider:
        return _load_hosted(config, config.provider, backends)
    checkpoint = find_checkpoint(config.source, config.revision, weights=False)
    settings = read_pooling(checkpoint, config)
    check_settings(config, settings.task if settings else "generate")
    if not config.upstream:
        backends.check_embedded(config, checkpoint, settings)
    fetch = weights and not config.upstream
    if settings:
        return _load_pooler(config, checkpoint, settings, backends, fetch=fetch)
    return _load_generator(config, checkpoint, backends, fetch=fetch)


def check_settings(config: ModelConfig, task: Task) -> None:
    """Refuses a setting that is for other tasks, and a price that would make output free by omission."""
    if task != "generate" and (unused := sorted(_GENERATION_ONLY & config.model_fields_set)):
        raise SetupError(
            f"{config.name}: {unused[0]} is a setting of models that generate, and this one's task is "
            f"{task}: remove it"
        )
    for key, tasks in _POOLING_ONLY.items():
        if getattr(config, key) and task not in tasks:
            raise SetupError(
                f"{config.name}: {key} is not a setting of a model whose task is {task}: remove it"
            )
    if task == "generate" and config.price and config.price.output is None:
        raise SetupError(f"{config.name} generates, so its price needs an output: write 0 if that is free")


def _load_hosted(config: ModelConfig, provider: ProviderConfig, backends: BackendOpener) -> ServedModel:
    check_settings(config, provider.task)
    if provider.task == "embed":
        return HostedEmbedder(
            config=config, revision=provider.model, backend=cast(EmbeddingProvider, backends.provider(config))
        )
    prefixes = [message_prefix(prefix) for prefix in config.shared_prefixes]
    backend = backends.provider(config)
    check_file(config, prefixes, backend.capacity)
    return HostedChat(
        config=config, revision=provider.model, backend=cast(ChatProvider, backend), prefixes=prefixes
    )


def _load_generator(
    config: ModelConfig, checkpoint: Checkpoint, backends: BackendOpener, *, fetch: bool
) -> ServedGenerator:
    stated_window = checkpoint.text_config.get("max_position_embeddings")
    if config.upstream and config.upstream.kind != "llama.cpp":
        stated_window = None  # these pass the model's own window only when their operator extends it
    limit = _limit(config, checkpoint, checkpoint.longest_window, stated_window)
    tokenizer = Tokenizer(checkpoint, limit)
    capacity = Capacity(limit, _vocab_size(config, checkpoint, tokenizer))
    template = ChatTemplate.load(checkpoint, tokenizer, config.reply_format)
    prefixes = [DeclaredPrefix(prefix, tokenizer, template) for prefix in config.shared_prefixes]
    shared = [prefix.encode() for prefix in prefixes]
    check_file(config, shared, capacity)
    eos_ids = _eos_ids(checkpoint, tokenizer, template)
    if fetch:
        checkpoint.fetch_weights()
    backend = backends.generator(ModelFiles(config, checkpoint, capacity, tokenizer), eos_ids, shared)
    tokenizer.window = backend.capacity.max_model_len  # which the engine may have shortened
    return ServedGenerator(
        config=config,
        revision=checkpoint.revision,
        tokenizer=tokenizer,
        backend=backend,
        template=template,
        prefixes=prefixes,
    )


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, template: ChatTemplate | None) -> frozenset[int]:
    of_format = map(tokenizer.token_id, template.reply_format.end_tokens if template else ())
    named = [tokenizer.named_id("eos_token"), *of_format]
    return checkpoint.eos_ids | {token for token in named if token is not None}


def _load_pooler(
    config: ModelConfig,
    checkpoint: Checkpoint,
    settings: PoolingSettings,
    backends: BackendOpener,
    *,
    fetch: bool,
) -> ServedPooler:
    limit = _limit(config, checkpoint, settings.window, settings.limit)
    tokenizer = Tokenizer(checkpoint, limit)
    capacity = Capacity(limit, _vocab_size(config, checkpoint, tokenizer))
    roles = RoleTokenizer(config.name, tokenizer, settings)
    if config.upstream and settings.task == "late_interaction":
        raise SetupError(
            f"{config.name}: late interaction runs only on the embedded engine, since "
            f"{config.upstream.kind} doesn't score as ColBERT does: remove `upstream`"
        )
    if config.upstream and settings.scores_by_logits:
        raise SetupError(
            f"{config.name}: a yes-or-no reranker runs only on the embedded engine: remove `upstream`"
        )
    if fetch:
        checkpoint.fetch_weights()
    return ServedPooler(
        config=config,
        revision=checkpoint.revision,
        task=settings.task,
        tokenizer=tokenizer,
        backend=backends.pooler(ModelFiles(config, checkpoint, capacity, tokenizer), settings),
        roles=roles,
    )


def _limit(config: ModelConfig, checkpoint: Checkpoint, window: int | None, default: int | None) -> int:
    if config.upstream:  # which lowers this to its replicas' window, once they have answered
        return config.max_model_len or default or MAX_WINDOW
    limit = config.max_model_len or default or window
    if not isinstance(limit, int):
        raise SetupError(
            f"the config.json of {checkpoint.source} ({checkpoint.architecture}) states no window: "
            "set max_model_len, and `upstream` if the embedded engine doesn't run that architecture"
        )
    if window and limit > window:
        raise SetupError(
            f"{config.name}: max_model_len is {limit}, beyond the model's own window of {window} tokens: "
            "lower it"
        )
    return limit


def _vocab_size(config: ModelConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> int:
    if not (checkpoint.vocab_size or config.upstream):
        raise SetupError(f"the config.json of {checkpoint.source} has no vocab_size")
    return checkpoint.vocab_size or tokenizer.size


def check_started(model: ServedModel) -> None:
    """An upstream's window is known only once its backend has started."""
    if isinstance(model, ServedGenerator):
        check_file(model.config, [prefix.encode() for prefix in model.prefixes], model.backend.capacity)
