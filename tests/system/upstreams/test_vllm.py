"""The gateway in front of real, stock vLLM."""

import json
import re

import httpx
import jsonschema
import numpy as np
import pytest

from partywall.checkpoint.hub import find_checkpoint
from tests.support.driving import JUDGEMENT, VERDICT
from tests.support.engines import audit, vllm
from tests.support.server import CHAT_MODEL, Server, wait_for
from tests.system.upstreams.checks import check_protocols, check_stops_and_choices

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

WINDOW = 1024
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def config(source, engine):
    upstream = {"kind": "vllm", "urls": [engine.url], "accept_shared_grammar_cache": True}
    return {"models": [{"name": "chat", "source": source, "upstream": upstream}]}


@pytest.fixture(scope="class")
def stock(tmp_path_factory):
    flags = ["--max-model-len", WINDOW, "--enable-prompt-tokens-details"]
    with vllm(find_checkpoint(CHAT_MODEL).folder, tmp_path_factory.mktemp("vllm"), *flags) as engine:
        yield engine


@pytest.fixture(scope="class")
def server(stock, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gateway"), config(CHAT_MODEL, stock)) as server:
        yield server


class TestGeneration:
    def complete(self, server, tenant="acme", **fields):
        response = server.post("/v1/completions", {"model": "chat", "temperature": 0} | fields, tenant)
        assert response.status_code == 200, response.text
        return response.json()

    @pytest.mark.parametrize(
        "fields",
        [
            {"prompt": "猫🙂猫🙂猫🙂猫🙂", "max_tokens": 10},
            {"prompt": "One, two, three,", "max_tokens": 20, "stop": [" six"]},
            {"prompt": "Rain falls on", "max_tokens": 3, "logprobs": 2, "echo": True},
            {"prompt": "Rain falls on", "max_tokens": 0, "logprobs": 1, "echo": True},
            {"prompt": "Rain", "max_tokens": 6, "min_tokens": 4, "logit_bias": {"2": 100}},
            {"prompt": "Rain", "max_tokens": 6, "temperature": 1, "seed": 3, "presence_penalty": 1},
        ],
    )
    def test_replies_equal_vllms_own(self, fields, server, stock):
        ours = self.complete(server, **fields)["choices"][0]
        body = {"model": "chat", "temperature": 0} | fields
        theirs = httpx.post(f"{stock.url}/v1/completions", json=body, timeout=120).json()["choices"][0]
        assert (ours["text"], ours["finish_reason"]) == (theirs["text"], theirs["finish_reason"])
        if "logprobs" in fields:
            values = [choice["logprobs"]["token_logprobs"][1:] for choice in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)

    def test_a_prompt_hits_for_its_sender_alone_even_when_a_stop_string_ends_it(self, server):
        fields = {"prompt": "One, two, three. " * 30, "max_tokens": 30, "stop": ","}
        usages = [self.complete(server, tenant, **fields)["usage"] for tenant in ("acme", "acme", "globex")]
        first, again, other = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        assert first == other == 0 < again

    def test_a_schema_is_enforced(self, server):
        (choice,) = server.post("/v1/chat/completions", JUDGEMENT).json()["choices"]
        jsonschema.validate(json.loads(choice["message"]["content"]), VERDICT)

    def test_each_protocol_and_its_own_fields_work(self, server, stock):
        check_protocols(server)
        check_stops_and_choices(server)
        (choice,) = self.complete(server, prompt="A", structured_outputs={"regex": r"\d{3}-[ab]"})["choices"]
        assert re.fullmatch(r"\d{3}-[ab]", choice["text"])

        fields = {"model": "chat", "prompt": "Rain falls on", "max_tokens": 1, "prompt_logprobs": 2}
        ours = self.complete(server, **fields)["choices"][0]["prompt_logprobs"]
        theirs = httpx.post(f"{stock.url}/v1/completions", json=fields).json()["choices"][0][
            "prompt_logprobs"
        ]
        for own, other in zip(ours[1:], theirs[1:], strict=True):
            assert own.keys() == other.keys()
            assert all(own[token]["rank"] in (None, other[token]["rank"]) for token in own)
            assert [own[token]["logprob"] for token in own] == pytest.approx(
                [other[token]["logprob"] for token in own], abs=1e-3
            )

    def test_the_window_is_served_in_full_and_no_further(self, server):
        fields = {"model": "chat", "prompt": [500] * (WINDOW - 2), "ignore_eos": True}
        assert self.complete(server, max_tokens=2, **fields)["usage"]["total_tokens"] == WINDOW
        assert server.post("/v1/completions", fields | {"max_tokens": 3}).status_code == 400

    def test_a_disconnect_cancels_the_request(self, server, stock):
        def idle():
            lines = httpx.get(f"{stock.url}/metrics").text.splitlines()
            return all(
                line.endswith(" 0.0") for line in lines if line.startswith("vllm:num_requests_running")
            )

        body = {"model": "chat", "prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body, headers=server.auth()) as response:
            lines = response.iter_lines()
            next(lines)
            wait_for(lambda: not idle())
        wait_for(idle, 10)

    def test_the_audit_finds_the_leak_without_the_gateway_and_none_through_it(self, server, stock):
        assert audit(server.url, *server.keys.values(), "--route", "chat") == "no-leak-found"
        assert audit(stock.url, "one", "another") == "leak"


def test_embeddings_equal_the_references(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = ["A red kite", "The form is due in April, with its receipts."]
    with (
        vllm(find_checkpoint(EMBEDDER).folder, tmp_path) as engine,
        Server(tmp_path, config(EMBEDDER, engine)) as server,
    ):
        reply = server.post("/v1/embeddings", {"model": "chat", "input": texts, "padding": "max_length"})
    vectors = [item["embedding"] for item in reply.json()["data"]]
    np.testing.assert_allclose(vectors, SentenceTransformer(EMBEDDER).encode(texts), atol=1e-4)


def test_cross_encoder_scores_equal_the_references(tmp_path):
    from sentence_transformers import CrossEncoder

    query, documents = (
        "Where do kites nest?",
        ["Red kites nest in tall trees.", "Type [SEP] to split 🙂 it.", ""],
    )
    with (
        vllm(find_checkpoint(RERANKER).folder, tmp_path) as engine,
        Server(tmp_path, config(RERANKER, engine)) as server,
    ):
        reply = server.post("/score", {"model": "chat", "queries": query, "documents": documents})
    # Typed by a user, the marker is text; the reference reads it so only in lower case.
    expected = CrossEncoder(RERANKER).predict([(query, document.lower()) for document in documents])
    np.testing.assert_allclose([item["score"] for item in reply.json()["data"]], expected, atol=1e-3)
