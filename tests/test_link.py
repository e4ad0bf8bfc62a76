"""Fuzzes the reader of an upstream's event stream."""

import asyncio
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partywall.link import Final, Link

cuts = st.sets(st.integers(1, 200), max_size=60)
fragments = st.sampled_from([b"\ndata:", b"\n", b"\r", b" "]) | st.binary(max_size=4)
NOT_DATA = [b"", b": data: a comment", b"event: data", b"id: 7", b"data:", b"data: [DONE]"]


def read(stream, cuts=(), max_event_bytes=2**20):
    """The events of a reply that arrives cut at these offsets."""
    edges = [0, *sorted(cut for cut in cuts if cut < len(stream)), len(stream)]
    pieces, events = (stream[start:end] for start, end in pairwise(edges)), []

    async def readany():
        return next(pieces, b"")

    async def send(*_):
        return nullcontext(SimpleNamespace(content=SimpleNamespace(readany=readany)))

    def take(some):
        events.extend(some)
        return True

    link = Link("", {}, 60, keep_alive=0)
    link._send = send
    asyncio.run(link.stream("", {}, take, progress=lambda: len(events), max_event_bytes=max_event_bytes))
    return events


@given(
    st.lists(st.tuples(st.sampled_from(NOT_DATA), st.text().map(orjson.dumps)), max_size=6),
    st.sampled_from([b"data:", b"data: "]),
    st.sampled_from([b"\n", b"\r\n"]),
    cuts,
)
def test_whole_events_are_read_back_and_a_cut_one_is_not(events, field, end, cuts):
    stream = b"".join(other + end + field + data + end * 2 for other, data in events)
    assert read(stream + b'data: {"cut', cuts) == [data for _, data in events]


@given(st.lists(fragments).map(b"".join), cuts)
def test_any_bytes_read_the_same_however_they_are_divided(stream, cuts):
    assert read(stream) == read(stream, cuts) == read(stream, range(1, len(stream)))


@given(cuts)
def test_the_limit_is_on_each_event_however_they_are_divided(cuts):
    event = b"data: " + b"x" * 30
    assert len(read((event + b"\n") * 5, cuts, len(event))) == 5
    for ending in (b"x\n", b"x"):
        with pytest.raises(Final, match="more than the 36 bytes"):
            read(event + b"\n" + event + ending, cuts, len(event))
