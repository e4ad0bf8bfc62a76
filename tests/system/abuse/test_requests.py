import json
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.operated import at_once
from tests.support.server import wait_for
from tests.system.abuse.wires import COMPLETIONS, HELLO, answer, connect, head, memory_cap, refusal, request

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
MIB = 2**20
PROSE = "The wall between our gardens, of old brick, needs mending. "


def send(server, path, content, tenant="acme"):
    return server.http.post(path, content=content, headers=server.auth(tenant))


def chat(content="Hello", **fields):
    return {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with connect(server) as wire:
        wire.sendall(head(server.keys["acme"], 10**10))
        assert answer(wire) == (413, "body_too_large")


def test_a_huge_body_of_unstated_length_is_not_kept(server):
    with memory_cap(server, 100):
        assert refusal(send(server, COMPLETIONS, (b" " * MIB for _ in range(200)))) == (413, "body_too_large")


def test_bodies_without_a_key_are_not_kept(server):
    post = partial(server.http.post, COMPLETIONS, content=b" " * 15 * MIB)
    with memory_cap(server, 50):
        assert {response.status_code for response in at_once([post] * 12)} == {401}


def test_a_tenant_whose_share_is_full_is_refused_alone_and_only_for_now(server):
    server.add("hoarder")
    key = server.keys["hoarder"]
    with ExitStack() as stack:
        for _ in range(4):
            wire = stack.enter_context(connect(server))
            wire.sendall(head(key, 15 * MIB, extra="Expect: 100-continue\r\n"))
            assert wire.recv(100).startswith(b"HTTP/1.1 100")
        large = json.dumps(HELLO).encode() + b" " * 8 * MIB
        for content in (large, iter([large])):
            refused = send(server, COMPLETIONS, content, "hoarder")
            assert (*refusal(refused), refused.headers["retry-after"]) == (429, "memory_limit_exceeded", "1")
        assert send(server, COMPLETIONS, large, "globex").status_code == 200
    wait_for(lambda: send(server, COMPLETIONS, large, "hoarder").status_code == 200)


def test_a_reply_that_is_not_read_counts_against_its_tenant(server):
    server.add("idler")
    padding = {"metadata": " " * 14 * MIB}
    fields = {"model": "tiny", "prompt": "x" * 400_000, "return_offsets_mapping": True, **padding}
    with ExitStack() as stack:
        statuses = []
        for _ in range(4):
            wire = stack.enter_context(connect(server))
            wire.settimeout(120)
            wire.sendall(request(server.keys["idler"], fields, "/tokenize"))
            statuses.append(int(wire.recv(12)[-3:]))
    assert statuses == [200, 200, 200, 429]


@pytest.mark.parametrize(
    ("opening", "item", "closing"),
    [(b'{"metadata":[', b"[],", b"0]}"), (b'{"prompt":[', b"1,", b"1]}"), (b"{", b'"a":1,', b'"b":1}')],
)
def test_millions_of_tiny_items_are_refused_unparsed(server, opening, item, closing):
    with memory_cap(server, 100):
        response = send(server, COMPLETIONS, opening + item * (15 * MIB // len(item)) + closing)
    assert refusal(response) == (413, "body_too_large")


def test_tiny_items_inside_the_arguments_of_a_tool_call_count_too(server):
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 100_000})}}
    response = server.post(CHAT, chat(messages=[{"role": "assistant", "tool_calls": [call]}]))
    assert refusal(response) == (413, "body_too_large")


@pytest.mark.parametrize("depth", [300, 1000, 50_000])
@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"a": "DEEP"}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"a": "DEEP"}}}]},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": {"const": "DEEP"}},
            }
        },
        {"stop_token_ids": "DEEP"},
    ],
)
def test_deep_json_is_refused(server, fields, depth):
    body = json.dumps(chat(**fields)).replace('"DEEP"', "[" * depth + "]" * depth)
    assert send(server, CHAT, body).status_code == 400


@pytest.mark.parametrize("truncate", [None, -1])
@pytest.mark.parametrize(
    ("path", "window", "fields"),
    [
        (COMPLETIONS, 512, lambda text: {**HELLO, "prompt": text}),
        (CHAT, 512, chat),
        ("/tokenize", 512, lambda text: {"model": "tiny", "prompt": text}),
        (EMBEDDINGS, 256, lambda text: {"model": "embed", "input": text}),
        ("/rerank", 256, lambda text: {"model": "embed", "query": "a", "documents": [text]}),
    ],
)
def test_fifteen_megabytes_without_spaces_are_refused_unread(server, path, window, fields, truncate):
    with memory_cap(server, 200):
        response = server.post(path, {**fields("1<" * 7 * MIB), "truncate_prompt_tokens": truncate})
    assert refusal(response) == (400, "context_length_exceeded")
    assert f"maximum context length is {window} tokens" in response.text


def test_a_megabyte_of_one_letter_tokens_is_refused_in_little_memory(server):
    with memory_cap(server, 150):
        response = server.post(EMBEDDINGS, {"model": "embed", "input": "1," * (MIB // 2)})
    assert "maximum context length is 256 tokens" in response.text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, lambda n: {**HELLO, "prompt": ["x" * 500] * n, "echo": True, "logprobs": 20}),
        (CHAT, lambda n: chat(max_tokens=400, logprobs=True, top_logprobs=20, n=n, stream=True)),
    ],
)
def test_a_reply_that_would_be_huge_is_refused_before_it_is_made(server, path, fields):
    assert refusal(server.post(path, fields(128))) == (400, "request_too_large")
    assert server.post(path, fields(2)).status_code == 200


def test_a_megabyte_of_prose_is_truncated(server):
    fields = {"model": "embed", "truncate_prompt_tokens": -1}
    long, short = (
        server.post(EMBEDDINGS, {**fields, "input": PROSE * count}).json()["data"]
        for count in (MIB // len(PROSE) + 1, 100)
    )
    assert long == short


def test_others_are_served_while_the_largest_batch_is_tokenized(server):
    server.add("indexer")
    fields = {"model": "embed", "input": [PROSE * 35] * 2048, "truncate_prompt_tokens": 4}
    with connect(server) as wire:
        wire.settimeout(240)
        wire.sendall(request(server.keys["indexer"], fields, EMBEDDINGS))
        for size in (1, 5000) * 3:  # on the event loop, and in a thread
            tokens = server.post("/tokenize", {"model": "tiny", "prompt": "x" * size}, "globex")
            assert tokens.json()["count"] == size
        assert server.metric("prompt_tokens_total", tenant="indexer") == 0
        assert answer(wire) == (200, None)
