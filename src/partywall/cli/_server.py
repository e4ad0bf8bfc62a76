"""The life of the serving process."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from partywall.api.connections import Connection, sweep
from partywall.api.service import Service
from partywall.cli._banner import announce
from partywall.cli._models import ModelLoader
from partywall.config.server import ServerConfig
from partywall.core.errors import SetupError, Unavailable
from partywall.logs import configure_logging
from partywall.tenancy.alerts import AlertRecord
from partywall.tenancy.service import Tenancy
from partywall.tenancy.store import Conflict, Store

log = logging.getLogger(__name__)

FIRST_TENANTS = ("acme", "globex")
HANG_UP_SECONDS = 2  # for requests that were ended to say so


def run(config: ServerConfig) -> None:
    _allow_many_connections()
    configure_logging(config.log_format, config.log_level)
    # The engine's thread needs the GIL between steps, and by default may wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    # Texts are tokenized one at a time, so the library's own pool would only add a hop to a thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with ExitStack() as stack:
        # The ports come first, so that one in use fails before any model is loaded.
        tenants = stack.enter_context(_bind(config.host, config.port, "--port"))
        admin = stack.enter_context(_bind(config.admin_host, config.admin_port, "--admin-port"))
        store = stack.enter_context(closing(Store.open(config.data_dir, config.database_url)))
        tenancy = Tenancy(config, store)

        def alert(kind: str, message: str, model: str | None = None) -> None:
            tenancy.alert(AlertRecord(kind, message, model=model))

        loader = stack.enter_context(closing(ModelLoader(store, config.threads, alert)))
        try:
            models = [loader.load(model) for model in config.models]
        except MemoryError:
            raise SetupError(
                "memory ran out while loading: free some, choose a smaller model, or lower kv_cache_tokens"
            ) from None
        uvloop.run(_serve(config, Service(config, tenancy, models), tenants, admin))


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is less than idle connections may take."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS states a hard limit that it doesn't grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(
    config: ServerConfig, service: Service, tenants: socket.socket, admin: socket.socket
) -> None:
    try:
        await service.start()
        _listen(tenants)
        _listen(admin)
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        # Last, so that a start that fails can't swallow keys which are shown only once.
        keys = _first_tenants(service.tenancy.store)
        # If upkeep ever fails, the group stops the server, which must not go on with stale keys.
        async with asyncio.TaskGroup() as tasks:
            maintenance = tasks.create_task(service.maintain())
            await service.tenancy.directory.catch_up()
            front, back = _Port(service.app, tenants, tasks), _Port(service.admin, admin, tasks)
            announce(config, service, tenants.getsockname()[1], admin.getsockname()[1], keys)

            await signalled.wait()
            log.info("draining")
            signalled.clear()
            impatience = tasks.create_task(signalled.wait())
            front.should_exit = True  # takes no new connection, and closes each as its reply ends
            await asyncio.wait(
                [front.task, impatience], timeout=config.drain_timeout, return_when=asyncio.FIRST_COMPLETED
            )
            service.app.end_all(Unavailable("The server is shutting down. Try again.", code="shutting_down"))
            await asyncio.gather(front.stop(), back.stop())
            impatience.cancel()
            maintenance.cancel()
    finally:
        await service.close()
    log.info("stopped")


class _Port(uvicorn.Server):
    """Serves from when it is made, and leaves signals to us."""

    def __init__(self, app: ASGIApp, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        self._waiting: dict[Connection, float] = {}
        protocol: Any = partial(Connection, waiting=self._waiting)
        settings = uvicorn.Config(
            app, lifespan="off", ws="none", access_log=False, log_config=None, server_header=False,
            interface="asgi3", proxy_headers=False, http=protocol,
        )  # fmt: skip
        super().__init__(settings)
        self.task = tasks.create_task(self.serve([listener]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            sweep(self.server_state.connections, self._waiting)
        return await super().on_tick(counter)

    async def stop(self) -> None:
        self.should_exit = True
        await asyncio.wait([self.task], timeout=HANG_UP_SECONDS)
        self.task.cancel()


def _first_tenants(store: Store) -> dict[str, str]:
    keys = {}
    if not store.tenants():
        with suppress(Conflict):  # another server on the same store was quicker
            for name in FIRST_TENANTS:
                keys[name] = store.add_tenant(name)
    return keys


def _bind(host: str, port: int, flag: str) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"can't listen on {host}:{port} ({error.strerror}): choose another with {flag}"
        ) from None
    return listener


def _listen(listener: socket.socket) -> None:
    try:
        listener.listen(2048)
    except OSError as error:  # two processes can bind one port, as long as neither listens yet
        raise SetupError(
            f"can't listen on port {listener.getsockname()[1]} ({error.strerror}): choose another"
        ) from None
