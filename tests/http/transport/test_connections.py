"""The stall check, over a real socket and by a clock that the test moves."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
import uvloop

from partywall.http.transport import ports
from partywall.http.transport.connections import STALL_SECONDS
from tests.support.server import wait_for

PIECE = b"x" * 2**18
PIECES = 20  # more than the kernel would buffer


@pytest.fixture(autouse=True)
def no_sweeps(monkeypatch):
    monkeypatch.setattr(ports, "sweep", lambda *_: None)


def replying(pieces):
    async def app(scope, receive, send):
        scope["log_fields"] = {"request_id": "the-id"}
        await send({"type": "http.response.start", "status": 200, "headers": []})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})

    return app


async def at_once(count):
    for _ in range(count):
        yield PIECE


class Reader:
    def __init__(self, wire, connection):
        self.connection, self.data, self._wire, self._now = connection, bytearray(), wire, 0

    async def read(self, size):
        """False once the connection has ended."""
        goal = len(self.data) + size
        while len(self.data) < goal and not self.has_all:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._wire, goal - len(self.data))):
                return False
            self.data += piece
        return not self.has_all

    async def let_pass(self, seconds):
        await asyncio.sleep(0.01)
        self._now += seconds
        self.connection.drop_if_stalled(self._now)

    async def until_the_server_waits(self):
        await asyncio.to_thread(wait_for, self.connection.transport.get_write_buffer_size)
        await asyncio.sleep(0.3)  # for the kernels' delayed acknowledgements
        await self.let_pass(0)

    @property
    def has_all(self):
        return self.data.endswith(b"\r\n0\r\n\r\n")


@asynccontextmanager
async def reader_of(pieces):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as wire:
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
        wire.connect(listener.getsockname())
        wire.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wire.setblocking(False)
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            port = ports.Port(replying(pieces), listener, tasks)
            await asyncio.to_thread(wait_for, lambda: port.server_state.connections)
            yield Reader(wire, *port.server_state.connections)
            await port.stop()


def test_a_slow_reader_gets_all_even_after_the_idle_timers_have_closed_its_connection(caplog):
    async def run():
        async with reader_of(at_once(PIECES)) as reader:
            connection = reader.connection
            while await reader.read(10 * 12 * 1024):
                await reader.let_pass(10)
                if connection in connection._waiting:
                    connection.timeout_keep_alive_handler()
                    connection.dismiss()
            assert reader.has_all

    uvloop.run(run())
    assert "stalled" not in caplog.text


def test_a_reader_who_has_made_progress_may_show_the_next_later():
    async def run():
        async with reader_of(at_once(4)) as reader:
            await reader.until_the_server_waits()
            await reader.read(len(PIECE))
            await reader.until_the_server_waits()
            await reader.let_pass(1.5 * STALL_SECONDS)
            await reader.read(4 * len(PIECE))
            assert reader.has_all

    uvloop.run(run())


def test_a_stream_that_keeps_just_ahead_of_its_reader_is_not_cut():
    async def run():
        events = asyncio.Queue()

        async def stream():
            while event := await events.get():
                yield event

        async with reader_of(stream()) as reader:
            transport = reader.connection.transport
            # Room for the backlog to stay put, as a small one does below the usual mark.
            transport.set_write_buffer_limits(8 * len(PIECE))
            for _ in range(3):
                events.put_nowait(PIECE)
            await reader.until_the_server_waits()
            for _ in range(12):
                events.put_nowait(PIECE * 2)
                await reader.read(len(PIECE) // 2 * 3)
                await reader.let_pass(STALL_SECONDS / 2)
                assert not transport.is_closing()
            events.put_nowait(b"")
            await reader.read(30 * len(PIECE))
            assert reader.has_all

    uvloop.run(run())


@pytest.mark.parametrize("pieces", [1, 4])
def test_a_reader_who_stalls_is_dropped_and_logged(caplog, pieces):
    async def run():
        async with reader_of(at_once(pieces)) as reader:
            await reader.until_the_server_waits()
            await reader.let_pass(STALL_SECONDS + 1)
            await reader.read(PIECES * len(PIECE))
            assert not reader.has_all

    uvloop.run(run())
    assert [each.fields for each in caplog.records if "stalled" in each.message] == [{"request_id": "the-id"}]
