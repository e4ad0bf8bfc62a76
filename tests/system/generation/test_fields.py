"""vLLM's fields, and control tokens where text goes, on the real model."""

import json
import re

import jsonschema
import pytest

from tests.support.protocols import CHAT, RESPONSES, answer_of, events_of, ignored

COMPLETIONS = "/v1/completions"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
TEMPLATED = "<|im_start|>user\nHi<|im_end|>\n"


@pytest.fixture
def post(chat_server):
    return lambda path, **body: chat_server.post(path, {"temperature": 0} | body)


@pytest.fixture
def complete(post):
    def complete(**body):
        response = post(COMPLETIONS, **{"max_tokens": 8} | body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    return complete


def test_a_stop_string_finds_a_control_token(post, complete):
    free = complete(prompt=TEMPLATED, logprobs=0)
    assert free["logprobs"]["tokens"][0] == "<|im_start|>"
    assert free["text"].startswith("assistant")
    for stop in ("<|im_start|>", "<|im_", "<|im_start|>assistant"):
        choice = complete(prompt=TEMPLATED, stop=[stop])
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    near_miss = post(COMPLETIONS, prompt=TEMPLATED, max_tokens=8, stop="<|im_start|>assistants", stream=True)
    assert "".join(event["choices"][0]["text"] for event in events_of(near_miss)) == free["text"]


@pytest.mark.parametrize("form", ["text", "ids", "cut"])
def test_each_echoed_offset_points_at_its_token(chat_server, complete, form):
    text = f"{TEMPLATED}<|im_start|>assistant\n  Très  bien"
    ids = chat_server.post("/tokenize", {"prompt": text}).json()["tokens"]
    fields = {"ids": {"prompt": ids}, "cut": {"truncate_prompt_tokens": len(ids) - 2}}.get(form, {})
    choice = complete(**{"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 3} | fields)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert "<|im_end|>" in tokens
    assert [
        choice["text"][start : start + len(token)] for token, start in zip(tokens, offsets, strict=True)
    ] == tokens


def test_a_last_message_is_continued(post):
    messages = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
    assert (
        answer_of(post(CHAT, messages=messages, continue_final_message=True, max_tokens=1)).text == " Paris"
    )
    contrary = post(CHAT, messages=messages, continue_final_message=True, add_generation_prompt=True)
    assert contrary.status_code == 400


def test_stop_token_ids_end_a_reply_and_wait_for_min_tokens(chat_server, complete):
    comma = chat_server.post("/tokenize", {"prompt": ","}).json()["tokens"]
    counting = {"prompt": "One, two, three, four,", "stop_token_ids": comma}
    for fields in ({}, {"ignore_eos": True}):
        choice = complete(**counting, **fields)
        assert (choice["text"], choice["finish_reason"]) == (" five", "stop")
    assert len(complete(**counting, min_tokens=3, logprobs=0)["logprobs"]["tokens"]) > 3


def test_prompt_logprobs_are_those_of_an_echo_with_their_ranks(chat_server, post, complete):
    prompt = "The capital of France is Lyon"
    ids = chat_server.post("/tokenize", {"prompt": prompt}).json()["tokens"]
    echoed = complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0)["logprobs"]["token_logprobs"]
    choice = complete(prompt=prompt, prompt_logprobs=1, max_tokens=1)
    first, *scored = choice["prompt_logprobs"]
    actual = [position[str(token)] for position, token in zip(scored, ids[1:], strict=True)]
    assert [first, *(each["logprob"] for each in actual)] == echoed
    assert all(len(position) == 1 + (own["rank"] > 1) for position, own in zip(scored, actual, strict=True))
    assert (actual[-1]["rank"] > 1, choice["logprobs"], prompt in choice["text"]) == (True, None, False)

    chat = post(CHAT, messages=CAPITAL, prompt_logprobs=0, max_tokens=1).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_a_response_has_the_logprobs_of_a_chat(post):
    chat = post(CHAT, messages=CAPITAL, logprobs=True, top_logprobs=2, max_tokens=3).json()
    response = post(RESPONSES, input=CAPITAL, top_logprobs=2, max_output_tokens=3).json()
    assert response["output"][0]["content"][0]["logprobs"] == chat["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"choice": ['Oslo "é"', "a/b.c"]}, r'Oslo "é"|a/b\.c'),
        ({"regex": r"\d{3}/[a-f]{2}"}, r"\d{3}/[a-f]{2}"),
        ({"json": {"enum": [1, 2]}}, "[12]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_structured_outputs_hold_even_when_hot(post, structured, pattern):
    response = post(CHAT, messages=CAPITAL, structured_outputs=structured, temperature=5, seed=1, n=4)
    for choice in response.json()["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def test_schemas_that_once_had_no_value_have_one(chat_server, post):
    comma = chat_server.post("/tokenize", {"prompt": ","}).json()["tokens"]
    price = {
        "anyOf": [
            {"type": "integer", "maximum": 99, "minimum": 0},
            {"type": "string", "pattern": r"^(?!-)\d+$"},
        ]
    }
    schema = {
        "type": "object",
        "required": ["n"],
        "additionalProperties": False,
        "patternProperties": {"^n$": price},
    }
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    response = post(
        CHAT, messages=CAPITAL, response_format=response_format, logit_bias=dict.fromkeys(comma, 100)
    )
    jsonschema.validate(json.loads(answer_of(response).text), schema)
    assert ignored(response) == {"response_format.anyOf"}
