"""The life of the serving process."""

import asyncio
import logging
import socket
import sys
from contextlib import ExitStack, closing

import uvicorn
import uvloop

from partywall.api.service import Service
from partywall.cli._banner import announce
from partywall.cli._models import ModelLoader
from partywall.config.server import ServerConfig
from partywall.core.errors import SetupError
from partywall.tenancy.store import Store

log = logging.getLogger(__name__)

FIRST_TENANTS = ("acme", "globex")


def run(config: ServerConfig) -> None:
    # The engine's thread needs the GIL between steps, and by default may wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    with ExitStack() as stack:
        listener = stack.enter_context(
            _bind(config.host, config.port, "--port")
        )  # first, so as to fail at once
        store = stack.enter_context(closing(Store.open(config.data_dir, config.database_url)))
        loader = stack.enter_context(closing(ModelLoader(store, config.threads, _alert)))
        service = Service(config, store, [loader.load(model) for model in config.models])
        uvloop.run(_serve(config, store, service, listener))


async def _serve(config: ServerConfig, store: Store, service: Service, listener: socket.socket) -> None:
    try:
        await service.start()
        # Last, so that a start that fails can't swallow keys which are shown only once.
        keys = {} if store.tenants() else {name: store.add_tenant(name) for name in FIRST_TENANTS}
        maintenance = asyncio.create_task(service.maintain())
        while not keys.keys() <= service.directory.tenants.keys():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        listener.listen(2048)
        announce(config, service, listener.getsockname()[1], keys)
        settings = uvicorn.Config(
            service.app, lifespan="off", ws="none", access_log=False, log_config=None, server_header=False,
            interface="asgi3", proxy_headers=False,
        )  # fmt: skip
        await uvicorn.Server(settings).serve([listener])
        maintenance.cancel()
    finally:
        await service.close()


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


def _alert(kind: str, message: str) -> None:
    log.warning("%s: %s", kind, message)
