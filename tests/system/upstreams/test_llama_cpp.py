"""The gateway in front of real llama.cpp servers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from partywall.audit.endpoint import AuditedServer, Party, open_session
from tests.support.driving import JUDGEMENT, PROMPT, VERDICT
from tests.support.engines import ISOLATING, audit, llama_cpp
from tests.support.server import CHAT_MODEL, Server, wait_for
from tests.system.upstreams.checks import QUESTION, check_protocols, check_stops_and_choices


def config(*engines):
    upstream = {
        "kind": "llama.cpp",
        "urls": [engine.url for engine in engines],
        "accept_shared_grammar_cache": True,
    }
    return {"models": [{"name": "chat", "source": CHAT_MODEL, "upstream": upstream}]}


@pytest.fixture(scope="module")
def llama(gguf):
    with llama_cpp(gguf, gguf.parent, *ISOLATING) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gateway"), config(llama)) as server:
        yield server


def complete(server, tenant="acme", **fields):
    body = {"model": "chat", "prompt": PROMPT[:12], "max_tokens": 1, "temperature": 0} | fields
    return server.post("/v1/completions", body, tenant)


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_openai_sdk_chats_and_streams(server):
    create = server.openai().chat.completions.create
    whole = create(
        model="chat", messages=QUESTION, temperature=0, max_tokens=12, logprobs=True, top_logprobs=2
    )
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert all(
        0 < sum(math.exp(top.logprob) for top in each.top_logprobs) <= 1.001
        for each in choice.logprobs.content
    )

    chunks = create(model="chat", messages=QUESTION, temperature=0, max_tokens=12, stop=" Paris", stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert streamed == choice.message.content.partition(" Paris")[0]


def test_a_prompt_hits_for_its_sender_alone(server):
    hits = [cached(complete(server, tenant)) for tenant in ("acme", "acme", "globex", "globex")]
    assert hits == [0, 11, 0, 11]
    assert cached(complete(server, cache_salt="a third scope, which must take a used slot")) == 0


def test_characters_that_span_tokens_arrive_whole(server):
    fields = {"prompt": "猫🙂猫🙂猫🙂猫🙂", "max_tokens": 5}
    reply = complete(server, **fields).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("猫🙂", 5)
    assert complete(server, logprobs=1, **fields).status_code == 502


def test_a_seed_repeats_and_each_choice_differs(server):
    fields = {"prompt": "My favourite word is", "temperature": 1, "seed": 5, "max_tokens": 4, "top_k": 50}
    first, second = ([c["text"] for c in complete(server, n=n, **fields).json()["choices"]] for n in (1, 2))
    assert first[0] == second[0] != second[1]


def test_a_schema_is_enforced(server):
    (choice,) = server.post("/v1/chat/completions", JUDGEMENT).json()["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), VERDICT)


def test_admission_stops_at_the_slots_window(server):
    refused = complete(server, prompt=[5] * 2048)
    assert refused.status_code == 400
    assert "maximum context length is 2048 tokens" in refused.json()["error"]["message"]


def test_a_disconnect_frees_the_slots(server):
    body = {"model": "chat", "prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "n": 2, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body, headers=server.auth()) as response:
        next(response.iter_lines())
    assert server.http.post(
        "/v1/completions", json=body | {"max_tokens": 1}, headers=server.auth(), timeout=20
    ).is_success


@pytest.mark.soak
def test_a_replica_killed_under_load_loses_only_replies_that_had_begun(gguf, tmp_path):
    with (
        llama_cpp(gguf, tmp_path, *ISOLATING) as victim,
        llama_cpp(gguf, tmp_path, *ISOLATING) as survivor,
        Server(tmp_path, config(victim, survivor)) as server,
        ThreadPoolExecutor(24) as clients,
    ):
        fields = {"prompt": "Once upon a time", "max_tokens": 8, "stream": True}
        sent = [clients.submit(complete, server, cache_salt=str(n), **fields) for n in range(60)]
        wait_for(lambda: sum(request.done() for request in sent) >= 8, 120)
        victim.process.kill()
        replies = [request.result() for request in sent]
        assert [reply.status_code for reply in replies] == [200] * 60
        assert sum('"error"' in reply.text for reply in replies) <= 2  # one for each of its slots
        assert wait_for(lambda: "upstream_down" in server.cli("alerts", "--json").stdout)


async def test_the_audit_can_go_on_straight_after_a_stream(llama):
    body = {"model": "chat", "prompt": "Rain", "max_tokens": 1, "stream": True}
    async with open_session() as session:
        endpoint = AuditedServer(
            session, llama.url, Party("A", "one"), Party("B", "another"), 10, lambda: None
        )
        for _ in range(10):
            assert (await endpoint.request(endpoint.a, "/v1/completions", body)).status == 200


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_the_audit_finds_the_leak_without_the_gateway_and_none_through_it(gguf, tmp_path):
    with llama_cpp(gguf, tmp_path, *ISOLATING) as llama:
        with Server(tmp_path, config(llama)) as server:
            assert audit(server.url, *server.keys.values(), "--route", "chat") == "no-leak-found"
        # With -sps 0 the two slots take turns, so a probe meets its prompt only if both were primed.
        assert audit(llama.url, "one", "another", "--primes", "2") == "leak"


def test_each_protocol_and_vllms_fields_work(server):
    check_protocols(server)
    check_stops_and_choices(server)


def test_all_that_it_cannot_honour_is_in_one_400(server):
    fields = {
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "structured_outputs": {"regex": "a"},
        "mystery": 1,
    }
    message = complete(server, **fields).json()["error"]["message"]
    assert [name for name in fields if name not in message] == []
