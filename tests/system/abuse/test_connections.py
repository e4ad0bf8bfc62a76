import select
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from partywall.http.transport.connections import MAX_HEAD_BYTES
from tests.support.server import wait_for
from tests.system.abuse.wires import (
    COMPLETIONS,
    HELLO,
    MOST_WAITING,
    SECONDS,
    answer,
    connect,
    head,
    read_to_the_end,
    request,
)

LONG_REPLY = {
    "model": "tiny",
    "prompt": "x" * 400_000,
    "return_offsets_mapping": True,
    "return_token_strs": True,
}


def drip(wire):
    """Sends a byte at a time, until the server says something or hangs up."""
    with suppress(ConnectionError):
        wait_for(lambda: select.select([wire], [], [], 0)[0] or not wire.send(b" "), 20)


def is_open(server, wire):
    peers = [connection.raddr for connection in psutil.Process(server.process.pid).net_connections()]
    return wire.getsockname() in peers


def test_large_headers_pass_on_every_request_of_a_connection(impatient):
    extra = f"Cookie: {'c' * (MAX_HEAD_BYTES - 500)}\r\n"
    with connect(impatient) as wire:
        for _ in range(3):
            wire.sendall(request(impatient.keys["acme"], HELLO, extra=extra))
            assert answer(wire) == (200, None)


@pytest.mark.parametrize("place", ["path", "header", "headers", "trailer"])
def test_endless_headers_are_refused(impatient, place):
    opening, filler = {
        "path": (b"GET /", b"a"),
        "header": (b"GET / HTTP/1.1\r\nCookie: ", b"a"),
        "headers": (b"GET / HTTP/1.1\r\n", b"a:\r\n"),
        "trailer": (head(impatient.keys["acme"]) + b"1\r\n{\r\n0\r\nA: ", b"a"),
    }[place]
    with connect(impatient) as wire:
        with suppress(ConnectionError):
            wire.sendall(opening + filler * 2 * MAX_HEAD_BYTES)
        assert answer(wire) == (431, "headers_too_large")


def test_what_is_not_http_is_refused(impatient):
    with connect(impatient) as wire:
        wire.sendall(b"\x16\x03\x01 hello")
        assert answer(wire) == (400, "invalid_http")


def test_only_the_first_of_pipelined_requests_is_answered(impatient):
    with connect(impatient) as wire:
        wire.sendall(request(impatient.keys["acme"], HELLO) * 20)
        replies = read_to_the_end(wire)
    assert replies.startswith(b"HTTP/1.1 200")
    assert (replies.count(b"HTTP/1.1"), replies.count(b"connection: close")) == (1, 1)


def test_silence_and_slow_headers_are_hung_up_on(impatient):
    with connect(impatient) as silent, connect(impatient) as slow:
        slow.sendall(b"GET /health HTTP/1.1\r\nCookie: a")
        drip(slow)
        assert read_to_the_end(slow) == read_to_the_end(silent) == b""


def test_a_slow_body_is_refused(impatient):
    with connect(impatient) as wire:
        wire.sendall(head(impatient.keys["acme"], 100_000))
        drip(wire)
        assert answer(wire) == (408, "request_timeout")


def test_a_refused_body_is_not_read_for_ever(impatient):
    with connect(impatient) as wire:
        wire.sendall(head("wrong", 10**12))
        assert answer(wire) == (401, "invalid_api_key")
        drip(wire)
        assert read_to_the_end(wire) == b""


def test_idle_connections_make_way_for_new_ones(impatient):
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(impatient)) for _ in range(4 * MOST_WAITING)]
        with connect(impatient) as newest:
            newest.sendall(request(impatient.keys["globex"], HELLO))
            assert answer(newest) == (200, None)
        assert len(select.select(idle, [], [], 0)[0]) >= 3 * MOST_WAITING


def test_a_reader_who_stalls_is_dropped(impatient):
    with connect(impatient) as wire:
        wire.sendall(request(impatient.keys["acme"], LONG_REPLY, "/tokenize"))
        wire.settimeout(120)
        assert wire.recv(12) == b"HTTP/1.1 200"
        assert impatient.post(COMPLETIONS, HELLO, "globex").status_code == 200
        wait_for(lambda: not is_open(impatient, wire))
        assert not read_to_the_end(wire).endswith(b"}")


def test_a_slow_reader_gets_all_of_a_long_reply(impatient):
    with impatient.http.stream("POST", "/tokenize", json=LONG_REPLY, headers=impatient.auth()) as response:
        size, read = int(response.headers["content-length"]), 0
        for piece in response.iter_raw():
            read += len(piece)
            time.sleep(2 * SECONDS * len(piece) / size)
    assert read == size
