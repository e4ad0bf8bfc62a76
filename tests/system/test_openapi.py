"""The server is held to its own document, by Schemathesis and by one rich request on each route."""

import json
import os
import shutil

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from examples.rag import EMBED, RERANK
from partywall.http.protocols import ENDPOINTS
from tests.support.families import TIME
from tests.support.protocols import MESSAGES, RESPONSES, body_for, events_of
from tests.support.server import Server

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
EXAMPLES = int(os.environ.get("PARTYWALL_TEST_EXAMPLES", "8"))
OPERATIONS = [(each.path.replace(":path", ""), each.method) for each in ENDPOINTS]

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "a"}]}
COMPLETION = {"model": "chat", "prompt": "a"}
PAIR = {"model": "rerank", "queries": "a", "documents": ["b", "c"]}
BARE = {"model": "embed", "inputs": "a"}
RANKING = {"model": "rerank", "query": "a", "documents": ["b", {"text": "c"}]}
SIMPLEST = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETION,
    "/v1/responses": {"model": "chat", "input": "a"},
    "/v1/responses/input_tokens": {"model": "chat", "input": "a"},
    "/v1/messages": CHAT | {"max_tokens": 3},
    "/v1/messages/count_tokens": CHAT,
    "/v1/embeddings": {"model": "embed", "input": "a"},
    **dict.fromkeys(["/embed", "/models/{model}/embed"], BARE),
    "/pooling": {"model": "embed", "input": "a"},
    "/classify": {"model": "rerank", "input": "a"},
    **dict.fromkeys(["/score", "/v1/score"], PAIR),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RANKING),
    "/tokenize": COMPLETION,
    "/detokenize": {"model": "chat", "tokens": [5]},
}
CALLING = {"tools": [TIME], "tool_choice": "required", "max_tokens": 200, "logprobs": True, "top_logprobs": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
DETAILS = ["token_strs", "token_type_ids", "attention_mask", "offsets_mapping"]
RICH = [
    ("/v1/chat/completions", CALLING),
    ("/v1/chat/completions", CALLING | STREAM),
    ("/v1/chat/completions", {"store": False, "metadata": {"a": 1}, "temperature": None, "unknown": None}),
    ("/v1/chat/completions", {"prompt_logprobs": 1, "verbosity": "low"}),
    *[
        (path, body_for(path, CHAT["messages"], [TIME], choice) | stream)
        for path in (RESPONSES, MESSAGES)
        for choice in ("get_time", "none")
        for stream in ({}, STREAM)
    ],
    ("/v1/responses", {"top_logprobs": 1} | STREAM),
    ("/v1/completions", {"echo": True, "logprobs": 1, "prompt_logprobs": 0}),
    ("/v1/completions", {"echo": True, "logprobs": 1} | STREAM),
    ("/v1/embeddings", {"encoding_format": "base64", "input": "a b c", "truncate_prompt_tokens": 3}),
    ("/pooling", {"task": "token_embed"}),
    ("/rerank", {"return_documents": False}),
    ("/rerank", {"documents": None, "texts": ["b"], "return_text": True}),
    ("/tokenize", {f"return_{name}": True for name in DETAILS}),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_checkpoint):
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("openapi") / "chat")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    models = [
        {"name": "chat", "source": str(folder), "default_max_tokens": 3},
        {"name": "embed", "source": EMBED},
        {"name": "rerank", "source": RERANK},
    ]
    with Server(folder.parent, {"models": models}) as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    """With its replies closed, so that a member which it leaves out fails a test."""
    document = server.http.get("/openapi.json", headers=server.auth()).json()
    for schema in document["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)
    return document


@pytest.fixture(scope="module")
def api(document):
    return schemathesis.openapi.from_dict(document)


def validate(document, value, schema):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def post(api, path, body):
    return api[path]["POST"].Case(body=body, path_parameters={"model": "embed"} if "{model}" in path else {})


def call(server, case):
    case.headers.pop("x-partywall-tenant", None)  # or every answer would be a 403
    response = case.call(base_url=server.url, headers=server.auth())
    case.validate_response(response, checks=CHECKS)
    return response


def test_the_document_is_valid_and_says_which_routes_need_a_key(server, document, api):
    api.validate()
    for path, method in OPERATIONS:
        is_open = document["paths"][path][method.lower()].get("security") == []
        assert server.http.request(method, path).status_code == (200 if is_open else 401)


@pytest.mark.parametrize(("path", "fields"), [*((path, {}) for path in SIMPLEST), *RICH])
def test_what_is_served_is_in_the_document(server, document, api, path, fields):
    body, operation = SIMPLEST[path] | fields, document["paths"][path]["post"]
    validate(document, body, operation["requestBody"]["content"]["application/json"]["schema"])
    assert call(server, post(api, path, body)).status_code == 200


@pytest.mark.parametrize(("path", "fields"), [(path, fields) for path, fields in RICH if "stream" in fields])
def test_each_event_of_a_stream_is_as_documented(server, document, path, fields):
    content = document["paths"][path]["post"]["responses"]["200"]["content"]
    stream = server.post(path, SIMPLEST[path] | fields)
    assert stream.text.endswith("[DONE]\n\n") == path.endswith("completions")
    for event in events_of(stream):
        assert "error" not in event
        validate(document, event, content["text/event-stream"]["x-itemSchema"])


def test_a_kept_response_and_a_tokenizer_are_as_documented(server, api):
    kept = {"id": server.post(RESPONSES, SIMPLEST[RESPONSES]).json()["id"]}
    cases = [
        api["/v1/responses/{id}"][method].Case(path_parameters=kept) for method in ("GET", "DELETE", "GET")
    ]
    assert [call(server, case).status_code for case in cases] == [200, 200, 404]
    assert call(server, api["/tokenizer_info"]["GET"].Case()).json()["eos_token"] == "<|im_end|>"


def test_a_model_is_as_documented(server, api):
    case = api["/v1/models/{model}"]["GET"].Case(path_parameters={"model": "chat"})
    assert call(server, case).status_code == 200


@pytest.mark.parametrize(
    ("path", "method", "mode"),
    [(*each, GenerationMode.POSITIVE) for each in OPERATIONS]
    + [(path, "POST", GenerationMode.NEGATIVE) for path in SIMPLEST],
)
def test_generated_requests_get_documented_answers(server, api, path, method, mode):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(api[path][method].as_strategy(generation_mode=mode))
    def check(case):
        call(server, case)
        if mode == GenerationMode.POSITIVE and method == "POST":
            # A random body seldom gets past the model's name, so each field also goes into one that does.
            for name, value in case.body.items():
                if value is not None:
                    call(server, post(api, path, SIMPLEST[path] | {name: value}))

    check()
