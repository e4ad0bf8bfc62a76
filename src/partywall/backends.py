"""Chooses and opens each model's backend. Nothing else knows which ones there are."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, cast

from partywall.checkpoint.hub import Checkpoint
from partywall.config.disk import DiskCacheConfig
from partywall.config.models import ModelConfig
from partywall.core.backend import ChatProvider, EmbeddingProvider, Generator, Pooler
from partywall.core.prefixes import SharedPrefix
from partywall.serving.loading import ModelFiles
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.store import Store
from partywall.text.pooling import PoolingSettings

if TYPE_CHECKING:
    from partywall.engine.cache.folder import DiskFolder
    from partywall.engine.loop import Engine


class Backends:
    """Each is imported late, so that a gateway never loads Numba, and an engine no HTTP client."""

    def __init__(
        self,
        store: Store,
        threads: int | None,
        alert: Callable[[AlertRecord], None],
        disk_cache: DiskCacheConfig | None = None,
    ) -> None:
        self._store = store
        self._threads = threads
        self._disk_cache = disk_cache
        self._alert = alert

    @staticmethod
    def check_embedded(config: ModelConfig, checkpoint: Checkpoint, pooling: PoolingSettings | None) -> None:
        from partywall.engine.models.families import read_family
        from partywall.engine.pooling.modules import read_pooling_family

        if pooling:
            read_pooling_family(checkpoint, pooling, config.max_model_len)
        else:
            read_family(checkpoint, needs_logits=True)

    def generator(
        self, files: ModelFiles, eos_ids: frozenset[int], prefixes: Sequence[SharedPrefix]
    ) -> Generator:
        if files.config.upstream:
            return cast(Generator, self._upstream(files, "generate", eos_ids))
        from partywall.engine.generation.backend import EmbeddedGenerator

        return EmbeddedGenerator(
            self._engine,
            files.checkpoint,
            files.config,
            capacity=files.capacity,
            vocabulary=files.tokenizer.vocabulary,
            eos_ids=eos_ids,
            prefixes=prefixes,
            folder=self._folder,
        )

    def pooler(self, files: ModelFiles, settings: PoolingSettings) -> Pooler:
        if files.config.upstream:
            return cast(Pooler, self._upstream(files, "embed" if settings.task == "embed" else "classify"))
        from partywall.engine.pooling.backend import EmbeddedPooler

        return EmbeddedPooler(
            self._engine,
            files.checkpoint,
            files.config,
            capacity=files.capacity,
            settings=settings,
            tokenizer=files.tokenizer,
        )

    def provider(self, config: ModelConfig) -> ChatProvider | EmbeddingProvider:
        from partywall.provider.assembly import open_provider

        return open_provider(config, self._store, self._alerts_of(config))

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.close()
        if folder := vars(self).get("_folder"):
            folder.close()

    @cached_property
    def _engine(self) -> "Engine":
        from partywall.engine.loop import Engine

        return Engine(self._threads)

    @cached_property
    def _folder(self) -> "DiskFolder | None":
        from partywall.engine.cache.folder import DiskFolder

        return DiskFolder(self._disk_cache) if self._disk_cache else None

    def _upstream(
        self,
        files: ModelFiles,
        task: Literal["generate", "embed", "classify"],
        eos_ids: frozenset[int] = frozenset(),
    ) -> Generator | Pooler:
        from partywall.upstream.assembly import open_upstream

        return open_upstream(
            files.config,
            task=task,
            tokenizer=files.tokenizer,
            capacity=files.capacity,
            is_vocab_size_stated=files.checkpoint.vocab_size is not None,
            eos_ids=eos_ids,
            store=self._store,
            alert=self._alerts_of(files.config),
        )

    def _alerts_of(self, config: ModelConfig) -> Callable[[str, str], None]:
        return lambda kind, message: self._alert(
            AlertRecord(kind, f"{config.name}: {message}", model=config.name)
        )
