"""Bad input gets a clear error and fails alone. The model is tiny, with a pool that just holds its window."""

import json

import pytest

from tests.support.server import Server, partywall

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LIMIT = 256


@pytest.fixture(scope="module")
def tight(tmp_path_factory, tiny_checkpoint):
    model = {"name": "tiny", "source": str(tiny_checkpoint), "max_model_len": LIMIT, "kv_cache_tokens": LIMIT}
    with Server(tmp_path_factory.mktemp("tight"), {"models": [model], "max_body_bytes": 100_000}) as server:
        yield server


@pytest.fixture
def server(tight):
    yield tight
    assert tight.post(CHAT, {"messages": HELLO, "max_tokens": 1}).status_code == 200
    assert "Traceback" not in tight.output


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str)
    assert response.headers["x-request-id"]
    return error


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [""]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": [259]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [True]}, "prompt[0]"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"n": 129}, "n"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"n": 2, "echo": True, "logprobs": 0}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": ""}, "stop"),
        ({"stop": [""]}, "stop[0]"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": "a" * 257}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": LIMIT + 1}, "truncate_prompt_tokens"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"stop_token_ids": [259]}, "stop_token_ids"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": ["a"]}, "stop_token_ids": [5]}, "stop_token_ids"),
        ({"best_of": 2}, "best_of"),
        ({"store": True}, "store"),
        ({"kv_transfer_params": {}}, "kv_transfer_params"),
        ({"stream_options": {"mystery": 1}}, "stream_options.mystery"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(server, fields, param):
    error = error_of(server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 2} | fields), 400)
    assert error["param"] == param


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "secret"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "content[0]"),
        ({"messages": [{"role": "user", "content": "secret \ud800"}]}, "messages"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_completion_tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_chat_is_explained_without_its_text(server, fields, named):
    response = server.http.post(CHAT, content=json.dumps({"messages": HELLO} | fields), headers=server.auth())
    assert named in error_of(response, 400)["message"]
    assert "secret" not in response.text


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": "b"}, "store": False, "service_tier": "auto", "prompt_cache_retention": "24h"},
        {"tools": None, "seed": None, "best_of": 1, "anything": None, "response_format": {"type": "text"}},
        {"stop": "\u0085", "messages": [{"role": "user", "content": "a\0b"}]},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, *HELLO]},
    ],
)
def test_what_changes_nothing_passes(server, fields):
    assert server.post(CHAT, {"messages": HELLO, "max_completion_tokens": 2} | fields).status_code == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": NaN}', b"\xff", b"[" * 5000], ids=lambda b: repr(b[:9])
)
def test_a_body_that_is_not_an_object(server, body):
    assert (
        error_of(server.http.post(COMPLETIONS, content=body, headers=server.auth()), 400)["code"]
        == "invalid_json"
    )


def test_a_body_over_the_limit_with_or_without_a_length(server):
    for content in (b" " * 100_001, iter([b" " * 60_000] * 2)):
        error_of(server.http.post(COMPLETIONS, content=content, headers=server.auth()), 413)


def test_every_route_but_the_probes_needs_a_key(server):
    for path in ("/health", "/livez", "/readyz"):
        assert server.http.get(path).status_code == 200
    for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/v1/models", "/metrics"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": server.keys["acme"]}):
            error_of(server.http.post(path, json={}, headers=headers), 401)
    error_of(server.http.get("/metrics", headers=server.auth()), 404)
    error_of(server.http.get(CHAT, headers=server.auth()), 405)


def test_the_clients_id_is_cleaned_and_bounded(server):
    response = server.post(
        COMPLETIONS, {"prompt": "a", "max_tokens": 1, "request_id": "a\r\nb: é" + "c" * 500}
    )
    assert response.headers["x-client-request-id"] == "ab: " + "c" * 121


def test_a_pool_that_just_holds_the_window_serves_all_of_it(server):
    request = {"prompt": [7] * 200, "ignore_eos": True, "n": 3}
    assert (
        server.post(COMPLETIONS, request | {"max_tokens": 56}).json()["usage"]["completion_tokens"] == 3 * 56
    )
    assert server.post(COMPLETIONS, request).json()["usage"]["completion_tokens"] == 3 * 56
    assert (
        error_of(server.post(COMPLETIONS, request | {"max_tokens": 57}), 400)["code"]
        == "context_length_exceeded"
    )
    cut = server.post(COMPLETIONS, request | {"max_tokens": 57, "truncate_prompt_tokens": -1})
    assert (cut.json()["usage"]["prompt_tokens"], cut.headers["x-partywall-truncated"]) == (199, "1")


def test_a_pool_smaller_than_the_window_never_serves(tmp_path, tiny_checkpoint):
    """A pool of 681,208 tokens once stood behind a window of 1,048,576. Here both are 2,048 times smaller."""
    model = {"source": str(tiny_checkpoint), "max_model_len": 512, "kv_cache_tokens": 332}
    (tmp_path / "config.yaml").write_text(
        json.dumps({"port": 0, "admin_port": 0, "data_dir": "d", "models": [model]})
    )
    done = partywall("serve", "--config", tmp_path / "config.yaml", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[-1] == (
        "error: a KV pool of 332 tokens can't hold the window of 512 tokens: "
        "raise kv_cache_tokens to at least 512, or lower max_model_len to 320"
    )


def test_after_the_fix_an_over_long_request_gets_no_output(server):
    server.post(COMPLETIONS, {"prompt": "another tenant's secret " * 8, "max_tokens": 1}, "globex")
    for stream in (False, True):
        response = server.post(COMPLETIONS, {"prompt": [7] * 400, "max_tokens": 20, "stream": stream})
        assert error_of(response, 400)["code"] == "context_length_exceeded"
        assert response.json().keys() == {"error"}
