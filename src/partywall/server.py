"""The one place that wires the parts together, and the life of the serving process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import uvloop

from partywall.checkpoint.hub import Checkpoint
from partywall.config.disk import DiskCacheConfig
from partywall.config.models import ModelConfig
from partywall.config.server import ServerConfig
from partywall.core.backend import ChatProvider, EmbeddingProvider, Generator, Pooler
from partywall.core.errors import SetupError, Unavailable
from partywall.core.prefixes import SharedPrefix
from partywall.http.admin.app import Admin
from partywall.http.protocols import ENDPOINTS
from partywall.http.transport.front import Front
from partywall.http.transport.ports import Port, allow_many_connections, bind, listen
from partywall.http.transport.routing import Routes
from partywall.logs import configure_logging
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.loading import ModelFiles, check_started, load_model
from partywall.serving.services import Serving
from partywall.serving.upkeep import Upkeep
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Conflict, Store
from partywall.text.pooling import PoolingSettings

if TYPE_CHECKING:
    from partywall.engine.cache.folder import DiskFolder
    from partywall.engine.loop import Engine

log = logging.getLogger(__name__)

FIRST_TENANTS = ("acme", "globex")


class Backends:
    """Opens the backend that a model's config asks for.

    Each is imported late, so that a gateway never loads Numba, and an engine no HTTP client.
    """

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


class Server:
    """Its tenants, its models, and the applications on its two ports."""

    def __init__(self, config: ServerConfig, store: Store, config_file: Path | None = None) -> None:
        self.config = config
        self.tenancy = Tenancy(config, store)
        self.catalog = Catalog()
        routes = Routes(ENDPOINTS, Serving(self.catalog, self.tenancy))
        self.front = Front(routes, self.tenancy, config.max_body_bytes)
        self.upkeep = Upkeep(self.tenancy, self.catalog, self.front.end_disallowed, config_file)
        self.admin = Admin(self.tenancy, self.catalog, self.upkeep, ENDPOINTS)

    async def start(self, models: Sequence[ServedModel]) -> None:
        await self.tenancy.limiter.counters.start()  # first, so that a wrong address fails at once
        for model in models:
            await self.upkeep.add(model)
            check_started(model)
        await self.tenancy.journal.start()
        await self.upkeep.start()

    async def maintain(self) -> None:
        """Runs for ever."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.upkeep.run())
            tasks.create_task(self.tenancy.journal.run())

    async def close(self) -> None:
        try:
            for model in self.catalog:
                await self.upkeep.remove(model.name)
        finally:
            await self.tenancy.journal.close()
            await self.tenancy.limiter.counters.close()
            await self.tenancy.shelf.close()


@dataclass(frozen=True, slots=True)
class Started:
    port: int
    admin_port: int
    new_keys: Mapping[str, str] = field(repr=False)  # by tenant, if the store had none


def run(
    config: ServerConfig, on_ready: Callable[[Server, Started], None], config_file: Path | None = None
) -> None:
    """Serves until it is signalled, and then drains."""
    allow_many_connections()
    configure_logging(config.log_format, config.log_level)
    # The engine's thread needs the GIL between steps, and by default may wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    # Texts are tokenized one at a time, so the library's own pool would only add a hop to a thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with ExitStack() as stack:
        # The ports come first, so that one in use fails before any model is loaded.
        tenants = stack.enter_context(bind(config.host, config.port, "--port"))
        admin = stack.enter_context(bind(config.admin_host, config.admin_port, "--admin-port"))
        store = stack.enter_context(closing(Store.open(config.data_dir, config.database_url)))
        server = Server(config, store, config_file)
        backends = Backends(store, config.threads, server.tenancy.alert, config.disk_cache)
        stack.callback(backends.close)
        try:
            models = [load_model(model, backends) for model in config.models]
        except MemoryError:
            raise SetupError(
                "memory ran out while loading: free some, choose a smaller model, or lower kv_cache_tokens"
            ) from None
        gc.collect()
        gc.freeze()  # what is left by now stays, so no collection need look through it again
        uvloop.run(_serve(server, models, tenants, admin, on_ready))


async def _serve(
    server: Server,
    models: Sequence[ServedModel],
    tenants: socket.socket,
    admin: socket.socket,
    on_ready: Callable[[Server, Started], None],
) -> None:
    try:
        await server.start(models)
        listen(tenants)
        listen(admin)
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        # Last, so that a start that fails can't swallow keys which are shown only once.
        keys = _first_tenants(server.tenancy.store)
        # If upkeep ever fails, the group stops the server, which must not go on with stale keys.
        async with asyncio.TaskGroup() as tasks:
            maintenance = tasks.create_task(server.maintain())
            await server.tenancy.directory.catch_up()
            front, back = Port(server.front, tenants, tasks), Port(server.admin, admin, tasks)
            on_ready(server, Started(tenants.getsockname()[1], admin.getsockname()[1], keys))

            await signalled.wait()
            log.info("draining")
            signalled.clear()
            impatience = tasks.create_task(signalled.wait())
            front.should_exit = True  # takes no new connection, and closes each as its reply ends
            await asyncio.wait(
                [front.task, impatience],
                timeout=server.config.drain_timeout,
                return_when=asyncio.FIRST_COMPLETED,
            )
            server.front.end_all(Unavailable("The server is shutting down. Try again.", code="shutting_down"))
            await asyncio.gather(front.stop(), back.stop())
            impatience.cancel()
            maintenance.cancel()
    finally:
        await server.close()
    log.info("stopped")


def _first_tenants(store: Store) -> dict[str, str]:
    keys = {}
    if not store.tenants():
        with suppress(Conflict):  # another server on the same store was quicker
            for name in FIRST_TENANTS:
                keys[name] = store.add_tenant(name)
    return keys
