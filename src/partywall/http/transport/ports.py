"""A port: its socket, and the server that takes its connections."""

import asyncio
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from partywall.core.errors import SetupError
from partywall.http.transport.connections import Connection, sweep

HANG_UP_SECONDS = 2  # for requests that were ended to say so


class Port(uvicorn.Server):
    """Serves from when it is made, and leaves signals to us."""

    def __init__(self, app: ASGIApp, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        self._waiting: dict[Connection, float] = {}
        protocol: Any = partial(Connection, waiting=self._waiting)
        settings = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            server_header=False,
            interface="asgi3",
            proxy_headers=False,
            http=protocol,
        )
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


def bind(host: str, port: int, flag: str) -> socket.socket:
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


def listen(listener: socket.socket) -> None:
    try:
        listener.listen(2048)
    except OSError as error:  # two processes can bind one port, as long as neither listens yet
        raise SetupError(
            f"can't listen on port {listener.getsockname()[1]} ({error.strerror}): choose another"
        ) from None


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is less than idle connections may take."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS states a hard limit that it doesn't grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
