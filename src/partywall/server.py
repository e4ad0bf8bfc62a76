"""The one place that wires the parts together, and the life of the serving process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from partywall.backends import Backends
from partywall.config.server import ServerConfig
from partywall.core.errors import PartywallError, SetupError, Unavailable
from partywall.http.admin.app import Admin
from partywall.http.admin.desk import Desk
from partywall.http.protocols import ENDPOINTS
from partywall.http.transport.doorway import Doorway
from partywall.http.transport.front import Front
from partywall.http.transport.ports import Port, allow_many_connections, bind, listen
from partywall.http.transport.routing import Routes
from partywall.logs import configure_logging, set_log_level
from partywall.serving.catalog import Catalog, ServedModel
from partywall.serving.reloading import Reloader
from partywall.serving.services import Serving
from partywall.serving.upkeep import Upkeep
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Conflict, Store

if TYPE_CHECKING:
    from partywall.http.transport.tracing import Tracing

log = logging.getLogger(__name__)

FIRST_TENANTS = ("acme", "globex")


@dataclass(frozen=True, slots=True)
class ConfigSource:
    file: Path | None
    read: Callable[[], ServerConfig]  # the file as it is now, under the same flags and environment


class Server:
    """Its tenants, its models, and the applications on its two ports."""

    def __init__(
        self,
        config: ServerConfig,
        store: Store,
        source: ConfigSource | None = None,
        doorway: Doorway | None = None,
    ) -> None:
        source = source or ConfigSource(None, lambda: config)
        self.doorway = doorway or Doorway()
        self.tenancy = Tenancy(config, store)
        self.catalog = Catalog()
        self._tracing = _open_tracing(config)
        self._backends = Backends(store, config.threads, self.tenancy.alert, config.disk_cache)
        routes = Routes(ENDPOINTS, Serving(self.catalog, self.tenancy))
        self.front = Front(routes, self.tenancy, config.max_body_bytes, self._tracing)
        self.upkeep = Upkeep(self.tenancy, self.catalog, self.front, source.file)
        self.reloader = Reloader(
            config,
            read_config=source.read,
            check=lambda config: self.front.credentials.check(config.oidc),
            apply=self._apply,
            backends=self._backends,
            catalog=self.catalog,
            upkeep=self.upkeep,
            tenancy=self.tenancy,
        )
        self.admin = Admin(
            self.tenancy.directory,
            partial(Desk, self.tenancy, self.catalog, self.upkeep, self.reloader, ENDPOINTS),
        )

    @property
    def config(self) -> ServerConfig:
        return self.reloader.config

    async def start(self, models: Sequence[ServedModel] = ()) -> None:
        """Serves the config's models, and these."""
        await self.tenancy.limiter.counters.start()  # first, so that a wrong address fails at once
        await self.upkeep.add(*await self.reloader.load(self.config.models), *models)
        await self.front.credentials.trust(self.config.oidc)
        await self.tenancy.journal.start()
        await self.upkeep.start()

    async def maintain(self) -> None:
        """Runs for ever."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.upkeep.run())
            tasks.create_task(self.tenancy.journal.run())

    async def close(self) -> None:
        async with AsyncExitStack() as steps:  # each is taken, from the last to the first, whichever fails
            if self._tracing:
                steps.push_async_callback(asyncio.to_thread, self._tracing.close)
            steps.callback(self._backends.close)
            steps.push_async_callback(self.front.credentials.trust, None)
            steps.push_async_callback(self.tenancy.shelf.close)
            steps.push_async_callback(self.tenancy.limiter.counters.close)
            steps.push_async_callback(self.tenancy.journal.close)
            steps.push_async_callback(self.upkeep.close)

    async def _apply(self, config: ServerConfig) -> None:
        set_log_level(config.log_level)
        self.tenancy.monitor.configure(config.monitor)
        self.doorway.open(self.front, config.cors_origins)
        await self.front.credentials.trust(config.oidc)


@dataclass(frozen=True, slots=True)
class Started:
    port: int
    admin_port: int
    new_keys: Mapping[str, str] = field(repr=False)  # by tenant, if the store had none


def run(config: ServerConfig, source: ConfigSource, on_ready: Callable[[Server, Started], None]) -> None:
    """Serves until it is signalled, and then drains."""
    allow_many_connections()
    configure_logging(config.log_format, config.log_level)
    # The engine's thread needs the GIL between steps, and by default may wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    # Texts are tokenized one at a time, so the library's own pool would only add a hop to a thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # The ports come first, so that one in use fails before any model is loaded.
    with (
        bind(config.host, config.port, "--port") as tenants,
        bind(config.admin_host, config.admin_port, "--admin-port") as admin,
    ):
        try:
            uvloop.run(_live(config, source, tenants, admin, on_ready))
        except* PartywallError as failures:
            raise failures.exceptions[0] from None
    log.info("stopped")


async def _live(
    config: ServerConfig,
    source: ConfigSource,
    tenants: socket.socket,
    admin: socket.socket,
    on_ready: Callable[[Server, Started], None],
) -> None:
    hung_up = _signalled(signal.SIGHUP)
    # If upkeep ever fails, the group stops the server, which must not go on with stale keys.
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        listen(tenants)
        doorway, ports = Doorway(), (tenants.getsockname()[1], admin.getsockname()[1])
        front = Port(doorway, tenants, tasks)
        log.info("opening the store", extra={"fields": {"port": ports[0]}})
        store = await asyncio.to_thread(Store.open, config.data_dir, config.database_url)
        stack.enter_context(closing(store))
        server = Server(config, store, source, doorway)
        stack.push_async_callback(server.close)
        await server.start()
        gc.collect()
        gc.freeze()  # what is left by now stays, so no collection need look through it again
        listen(admin)
        stopping = _signalled(signal.SIGTERM, signal.SIGINT)
        # Last, so that a start that fails can't swallow keys which are shown only once.
        keys = _first_tenants(store)
        maintenance = tasks.create_task(server.maintain())
        await server.tenancy.directory.catch_up()
        doorway.open(server.front, config.cors_origins)
        back = Port(server.admin, admin, tasks)
        on_ready(server, Started(*ports, keys))

        reloading = tasks.create_task(_reload_when(hung_up, server))
        await stopping.wait()
        reloading.cancel()
        await _drain(server, front, stopping)
        await asyncio.gather(front.stop(), back.stop())
        maintenance.cancel()


def _signalled(*numbers: signal.Signals) -> asyncio.Event:
    event = asyncio.Event()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # the command holds back one that comes before this
    return event


async def _reload_when(asked: asyncio.Event, server: Server) -> None:
    while await asked.wait():
        asked.clear()
        with suppress(SetupError):  # which is logged
            await server.reloader.reload(server.tenancy.store.acting_as("signal:SIGHUP"))


async def _drain(server: Server, port: Port, stopping: asyncio.Event) -> None:
    """Until its requests have ended, the time is up, or it is told to stop again."""
    log.info("draining")
    stopping.clear()
    impatience = asyncio.create_task(stopping.wait())
    port.should_exit = True  # takes no new connection, and closes each as its reply ends
    await asyncio.wait(
        [port.task, impatience], timeout=server.config.drain_timeout, return_when=asyncio.FIRST_COMPLETED
    )
    impatience.cancel()
    server.front.end_all(Unavailable("The server is shutting down. Try again.", code="shutting_down"))


def _open_tracing(config: ServerConfig) -> "Tracing | None":
    if config.otlp_endpoint is None:
        return None
    try:
        from partywall.http.transport.tracing import Tracing
    except ImportError:
        raise SetupError("otlp_endpoint needs OpenTelemetry: pip install 'partywall[otel]'") from None
    return Tracing(config.otlp_endpoint)


def _first_tenants(store: Store) -> dict[str, str]:
    keys = {}
    if not store.tenants():
        with suppress(Conflict):  # another server on the same store was quicker
            for name in FIRST_TENANTS:
                keys[name] = store.add_tenant(name)
    return keys
