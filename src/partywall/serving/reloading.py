"""Makes a running server what its config file now says: all of it, or none."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from partywall.checkpoint.hub import SETTINGS_FILES, WEIGHT_FILES
from partywall.config.models import ModelConfig
from partywall.config.server import RELOADED_KEYS, ServerConfig
from partywall.core.errors import PartywallError, SetupError
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.loading import BackendOpener, check_settings, load_model
from partywall.serving.upkeep import Upkeep
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Store
from partywall.text.prefixes import prefix_text

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

# No backend reads these, so a change to them leaves a model its cache.
AMENDED_KEYS = {"price", "default_max_tokens", "truncate", "ignore_fields"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Reloaded:
    """The first four name models, and the others keys of the config file."""

    added: list[str]
    replaced: list[str]  # loaded anew
    amended: list[str]
    removed: list[str]
    applied: list[str]
    needs_restart: list[str]  # these keep their old values until then


class Reloader:
    def __init__(
        self,
        config: ServerConfig,
        *,
        read_config: Callable[[], ServerConfig],
        check: Callable[[ServerConfig], Awaitable[None]],
        apply: Callable[[ServerConfig], Awaitable[None]],
        backends: BackendOpener,
        catalog: Catalog,
        upkeep: Upkeep,
        tenancy: Tenancy,
    ) -> None:
        """`check` and `apply` are for the keys other than `models`. Only the first may fail."""
        self.config = config  # as it is in effect
        self.needs_restart: Sequence[str] = ()
        self.failure: str | None = None  # of the last reload
        self.tried_at: float | None = None
        self._read_config = read_config
        self._check = check
        self._apply = apply
        self._backends = backends
        self._catalog = catalog
        self._upkeep = upkeep
        self._tenancy = tenancy
        self._reloading = asyncio.Lock()
        # Always the same one, so that what one model's loading has freed is there for the next.
        self._thread = ThreadPoolExecutor(1, "loading")

    async def load(self, configs: Sequence[ModelConfig]) -> list[ServedModel]:
        """All of them, or none. Their backends have yet to start."""
        models: list[ServedModel] = []
        try:
            for config in configs:
                log.info("loading %s", config.name)
                models.append(await self._in_thread(self._load, config))
        except BaseException:
            for model in models:
                await model.backend.close()
            raise
        return models

    async def reload(self, store: Store) -> Reloaded:
        """Raises SetupError if it changed nothing. `store` acts as whoever asked, for the audit log."""
        async with self._reloading:
            self.tried_at, self.failure = time.time(), None
            try:
                reloaded = await self._reload()
            except Exception as error:
                if not isinstance(error, PartywallError):
                    log.exception("a reload failed unexpectedly")
                cause = error if isinstance(error, PartywallError) else "the server's log has the cause"
                self.failure = f"the config was not reloaded, and nothing has changed: {cause}"
            else:
                await self._announce(reloaded, store)
                return reloaded
            self._tenancy.alert(AlertRecord("reload_failed", self.failure))
            raise SetupError(self.failure, code="reload_failed")

    async def _reload(self) -> Reloaded:
        read = await self._in_thread(self._read_config)
        await self._check(read)
        served = {model.name: model for model in self._catalog}
        to_load, amended = await self._in_thread(_compare, read.models, served)
        await self._upkeep.add(*await self.load(to_load))

        # Nothing fails from here on.
        for model in amended:
            self._upkeep.amend(model)
        removed = sorted(served.keys() - {config.name for config in read.models})
        for name in removed:
            self._upkeep.remove(name)
        changed = [key for key, value in read if key != "models" and value != getattr(self.config, key)]
        self.needs_restart = [key for key in changed if key not in RELOADED_KEYS]
        self.config = self.config.model_copy(update={key: getattr(read, key) for key in RELOADED_KEYS})
        await self._apply(self.config)
        return Reloaded(
            added=[config.name for config in to_load if config.name not in served],
            replaced=[config.name for config in to_load if config.name in served],
            amended=[model.name for model in amended],
            removed=removed,
            applied=[key for key in changed if key in RELOADED_KEYS],
            needs_restart=list(self.needs_restart),
        )

    async def _announce(self, reloaded: Reloaded, store: Store) -> None:
        changes = {kind: names for kind, names in asdict(reloaded).items() if names}
        with suppress(StoreUnavailable):  # which the journal logs
            await self._upkeep.report()
            await store.in_thread(store.note_reload, changes)
        log.info("reloaded", extra={"fields": changes})
        if reloaded.needs_restart:
            log.warning("these keys change only with a restart: %s", ", ".join(reloaded.needs_restart))

    def _load(self, config: ModelConfig) -> ServedModel:
        stamp = _stamp(config)  # first, so that a file which changes meanwhile is read again next time
        try:
            return replace(load_model(config, self._backends), stamp=stamp)
        except MemoryError:
            raise SetupError(
                "memory ran out while loading: free some, choose a smaller model, or lower kv_cache_tokens"
            ) from None

    async def _in_thread(self, work: Callable[..., ResultT], *arguments: Any) -> ResultT:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _compare(
    configs: Sequence[ModelConfig], served: dict[str, ServedModel]
) -> tuple[list[ModelConfig], list[ServedModel]]:
    """Those that have to be loaded, and those that keep their backend with other settings."""
    to_load, amended = [], []
    for config in configs:
        model = served.get(config.name)
        if model is None or model.stamp != _stamp(config):
            to_load.append(config)
        elif any(getattr(config, key) != getattr(model.config, key) for key in AMENDED_KEYS):
            check_settings(config, model.task)
            amended.append(replace(model, config=config))
    return to_load, amended


def _stamp(config: ModelConfig) -> object:
    """All that a model is loaded from. The hub is not asked whether a branch has moved."""
    files: list[tuple[Path, int, int]] = []
    if config.source and (folder := Path(config.source).expanduser()).is_dir():
        paths = sorted(path for pattern in SETTINGS_FILES + WEIGHT_FILES for path in folder.glob(pattern))
        files = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
    texts = [prefix_text(prefix) for prefix in config.shared_prefixes]
    return config.model_dump(exclude=AMENDED_KEYS), texts, files
