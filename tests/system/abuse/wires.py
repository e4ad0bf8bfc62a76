"""Requests that no HTTP client would send, and what they cost the server."""

import json
import socket
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from threading import Event, Thread

import httpx
import psutil

SECONDS = 2  # that the impatient server waits for anything
MOST_WAITING = 32
COMPLETIONS = "/v1/completions"
HELLO = {"model": "tiny", "prompt": "Hello", "max_tokens": 1}


def connect(server):
    wire = socket.socket()
    wire.setsockopt(
        socket.SOL_SOCKET, socket.SO_RCVBUF, 4096
    )  # or the kernel would read for a stalled reader
    wire.settimeout(20)
    wire.connect(("127.0.0.1", httpx.URL(server.url).port))
    return wire


def head(key, length=None, path=COMPLETIONS, extra=""):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {key}\r\n{framing}\r\n{extra}\r\n".encode()


def request(key, fields, path=COMPLETIONS, extra=""):
    body = json.dumps(fields).encode()
    return head(key, len(body), path, extra) + body


def answer(wire):
    """The status, and the code of the error if it is one."""
    response = HTTPResponse(wire)
    response.begin()
    return response.status, json.loads(response.read()).get("error", {}).get("code")


def read_to_the_end(wire):
    data = bytearray()
    with suppress(ConnectionResetError):
        while piece := wire.recv(2**16):
            data += piece
    return bytes(data)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@contextmanager
def memory_cap(server, megabytes):
    process, done = psutil.Process(server.process.pid), Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
    assert (max(sizes) - sizes[0]) / 1e6 < megabytes
