"""Paths, keys and encodings, as clients really send them."""

import gzip
import json
import zlib

import pytest

from tests.support.protocols import CHAT, MESSAGES, PATHS, hello
from tests.support.scripted import scripted

LIMIT = 100_000
BODY = json.dumps(hello(CHAT)).encode()


@pytest.fixture
async def model(tokenizer):
    async with scripted(tokenizer, "plain", "Hi", {"max_body_bytes": LIMIT}) as model:
        yield model


async def test_doubled_and_trailing_slashes_are_forgiven(model):
    root = str(model.http.base_url).rstrip("/")
    for path in PATHS:
        response = await model.http.post(f"{root}{path.replace('/', '//')}/", json=hello(path))
        assert response.status_code == 200
    for path in ("/v1/models/", "/v1/models/m/", "/v1//models//m", "/health/"):
        assert (await model.http.get(root + path)).status_code == 200


async def test_a_model_that_is_named_for_a_folder_keeps_its_slashes(model):
    await model.server.upkeep.add(model.served_as("/models/m/", "plain"))
    assert (await model.http.get("/v1/models//models/m/")).json()["id"] == "/models/m/"


async def test_a_404_names_the_path_and_the_nearest_route(model):
    response = await model.http.post("/chat/completions", json={})
    message = "There is no route /chat/completions. The nearest is /v1/chat/completions."
    assert (response.status_code, response.json()["error"]["message"]) == (404, message)
    doubled = (await model.http.post("/v1/v1/messages", json={})).json()
    assert (doubled["type"], doubled["error"]["type"]) == ("error", "not_found_error")
    hostile = (await model.http.get("/<b>%0A" + "a" * 5000)).json()["error"]["message"]
    assert hostile.startswith("There is no route /%3Cb%3E%0Aaaa")
    assert len(hostile) < 200


async def test_either_header_carries_the_key_and_bearer_comes_first(model):
    key = model.http.headers["x-api-key"]
    for headers, status in (
        ({}, 200),
        ({"authorization": f"Bearer {key}", "x-api-key": "a proxy's"}, 200),
        ({"authorization": "Bearer wrong"}, 401),
        ({"x-api-key": "wrong"}, 401),
    ):
        assert (await model.http.post(MESSAGES, json=hello(MESSAGES), headers=headers)).status_code == status


@pytest.mark.parametrize(
    ("encoding", "content", "status", "code"),
    [
        ("gzip", gzip.compress(BODY), 200, None),
        ("Deflate", zlib.compress(BODY), 200, None),
        ("utf-8", BODY, 200, None),
        ("gzip", gzip.compress(BODY.ljust(LIMIT)), 200, None),
        ("gzip", gzip.compress(BODY.ljust(LIMIT + 1)), 413, "body_too_large"),
        ("gzip", gzip.compress(b" " * 2**26), 413, "body_too_large"),
        ("gzip", gzip.compress(BODY)[:-4], 400, "invalid_encoding"),
        ("gzip", gzip.compress(BODY) * 2, 400, "invalid_encoding"),
        ("gzip", BODY, 400, "invalid_encoding"),
        ("br", BODY, 415, "unsupported_encoding"),
    ],
    ids=range(10),
)
async def test_a_compressed_body_is_served_within_the_limit(model, encoding, content, status, code):
    response = await model.http.post(CHAT, content=content, headers={"content-encoding": encoding})
    assert (response.status_code, response.json().get("error", {}).get("code")) == (status, code)
