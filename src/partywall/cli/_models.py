"""Builds each served model: its checkpoint, its tokenizer and its backend."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from partywall.api.served import ServedModel
from partywall.checkpoint.hub import Checkpoint, find_checkpoint
from partywall.config.models import ModelConfig
from partywall.core.admission import Capacity
from partywall.core.backend import Backend
from partywall.core.errors import SetupError
from partywall.core.prefixes import SharedPrefix
from partywall.tenancy.store import Store
from partywall.text.pooling import PoolingSettings, read_pooling
from partywall.text.prefixes import DeclaredPrefix
from partywall.text.roles import RoleTokenizer
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from partywall.engine.loop import Engine

_GENERATION_ONLY = {
    *("default_max_tokens", "shared_prefixes"),
    *("kv_cache_tokens", "kv_cache_dtype", "eviction", "working_share"),
}


class ModelLoader:
    def __init__(self, store: Store, threads: int | None, alert: Callable[..., None]) -> None:
        """`alert` takes a kind, a message and `model`, from the verification of an upstream."""
        self._store = store
        self._threads = threads
        self._alert = alert

    def load(self, config: ModelConfig) -> ServedModel:
        checkpoint = find_checkpoint(config.source, config.revision, weights=config.upstream is None)
        if settings := read_pooling(checkpoint):
            return self._load_pooling(config, checkpoint, settings)
        stated_window = checkpoint.text_config.get("max_position_embeddings")
        capacity = _capacity(config, checkpoint, checkpoint.longest_window, stated_window)
        tokenizer = Tokenizer(checkpoint, capacity.max_model_len)
        template = ChatTemplate.load(checkpoint, tokenizer)
        prefixes = [DeclaredPrefix(prefix, tokenizer, template) for prefix in config.shared_prefixes]
        shared = [prefix.encode() for prefix in prefixes]
        _check_prefixes(config, shared, capacity)
        backend = self._generator(config, checkpoint, capacity, tokenizer, shared)
        tokenizer.window = backend.capacity.max_model_len  # which the engine may have shortened
        return ServedModel(config, checkpoint.revision, "generate", tokenizer, backend, template, prefixes)

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.close()

    @cached_property
    def _engine(self) -> "Engine":
        from partywall.engine.loop import Engine  # late, so that a gateway never loads Numba

        return Engine(self._threads)

    def _load_pooling(
        self, config: ModelConfig, checkpoint: Checkpoint, settings: PoolingSettings
    ) -> ServedModel:
        if unused := sorted(_GENERATION_ONLY & config.model_fields_set):
            raise SetupError(
                f"{config.name}: {unused[0]} is a setting of models that generate, and this one's task is "
                f"{settings.task}: remove it"
            )
        capacity = _capacity(config, checkpoint, settings.window, settings.limit)
        tokenizer = Tokenizer(checkpoint, capacity.max_model_len)
        roles = RoleTokenizer(config.name, tokenizer, settings)
        backend = self._pooler(config, checkpoint, capacity, tokenizer, settings)
        return ServedModel(
            config, checkpoint.revision, settings.task, tokenizer, backend, role_tokenizer=roles
        )

    def _pooler(
        self, config: ModelConfig, checkpoint: Checkpoint, capacity: Capacity, tokenizer: Tokenizer,
        settings: PoolingSettings,
    ) -> Backend:  # fmt: skip
        if config.upstream and settings.task == "late_interaction":
            raise SetupError(
                f"{config.name}: late interaction runs only on the embedded engine, since "
                f"{config.upstream.kind} doesn't score as ColBERT does: remove `upstream`"
            )
        if config.upstream:
            from partywall.cli.upstreams import open_upstream

            return open_upstream(
                config, task="embed" if settings.task == "embed" else "classify", tokenizer=tokenizer,
                capacity=capacity, eos_ids=frozenset(), store=self._store,
                alert=partial(self._alert, model=config.name),
            )  # fmt: skip

        from partywall.engine.pooling.backend import EmbeddedPooler

        return EmbeddedPooler(
            self._engine, checkpoint, config, capacity=capacity, settings=settings, tokenizer=tokenizer
        )

    def _generator(
        self, config: ModelConfig, checkpoint: Checkpoint, capacity: Capacity, tokenizer: Tokenizer,
        shared: Sequence[SharedPrefix],
    ) -> Backend:  # fmt: skip
        named_eos = tokenizer.named_id("eos_token")
        eos_ids = checkpoint.eos_ids | ({named_eos} if named_eos is not None else set())
        if config.upstream:
            from partywall.cli.upstreams import open_upstream

            return open_upstream(
                config, task="generate", tokenizer=tokenizer, capacity=capacity, eos_ids=eos_ids,
                store=self._store, alert=partial(self._alert, model=config.name),
            )  # fmt: skip

        from partywall.engine.generation.backend import EmbeddedGenerator

        return EmbeddedGenerator(
            self._engine, checkpoint, config,
            capacity=capacity, vocabulary=tokenizer.vocabulary, eos_ids=eos_ids, prefixes=shared,
        )  # fmt: skip


def _capacity(
    config: ModelConfig, checkpoint: Checkpoint, window: int | None, default: int | None = None
) -> Capacity:
    limit, vocab_size = config.max_model_len or default or window, checkpoint.text_config.get("vocab_size")
    if not isinstance(vocab_size, int):
        raise SetupError(f"the config.json of {checkpoint.source} has no vocab_size")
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
    return Capacity(limit, vocab_size)


def _check_prefixes(config: ModelConfig, prefixes: Sequence[SharedPrefix], capacity: Capacity) -> None:
    for index, prefix in enumerate(prefixes):
        where = f"{config.name}: shared_prefixes[{index}]"
        if len(prefix.ids) >= capacity.max_model_len:
            raise SetupError(
                f"{where} has {len(prefix.ids)} tokens, which fill the window of {capacity.max_model_len}: "
                "shorten it or raise max_model_len"
            )
        if max(prefix.ids, default=0) >= capacity.vocab_size:
            raise SetupError(f"{where} has a token id outside the model's 0 to {capacity.vocab_size - 1}")
