"""Formats and tools on a real server, with a model whose template knows no tools."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.families import TIME, WEATHER, tool

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
PET = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$defs": {"age": {"type": "integer", "minimum": 3, "maximum": 17}},
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-zé]{2,6}$"},
        "age": {"$ref": "#/$defs/age"},
    },
    "required": ["name", "age"],
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def post(server, text="Good morning", tenant="acme", **fields):
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}
    return server.post("/v1/chat/completions", body, tenant)


def choices(server, *arguments, **fields):
    response = post(server, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_json_is_whole_with_stop_and_cut_only_with_length(chat_server):
    (whole,) = choices(chat_server, response_format=schema_format(FLAG), max_tokens=200)
    (cut,) = choices(chat_server, response_format=schema_format(FLAG), max_tokens=2)
    jsonschema.validate(json.loads(whole["message"]["content"]), FLAG)
    assert (whole["finish_reason"], cut["finish_reason"]) == ("stop", "length")


def test_a_model_that_wants_only_whitespace_still_ends(chat_server):
    spaces = chat_server.post("/tokenize", {"prompt": " "}).json()["tokens"]
    bias = dict.fromkeys(spaces, 100)
    (choice,) = choices(chat_server, response_format=schema_format(FLAG), logit_bias=bias, max_tokens=200)
    assert choice["finish_reason"] == "stop"


def test_every_hot_sample_satisfies_the_schema(chat_server):
    found = choices(chat_server, response_format=schema_format(PET), temperature=5, top_k=500, seed=1, n=6)
    pets = [json.loads(choice["message"]["content"]) for choice in found]
    for pet in pets:
        jsonschema.validate(pet, PET)
    assert len({pet["name"] for pet in pets}) > 1


def test_completions_take_a_format(chat_server):
    body = {"prompt": "Empty JSON:", "response_format": {"type": "json_object"}, "max_tokens": 1, "seed": 0}
    assert chat_server.post("/v1/completions", body).json()["choices"][0]["text"].startswith("{")


def test_constrained_replies_are_bit_identical_alone_and_in_company(chat_server):
    def ask(schema, tenant):
        fields = {"temperature": 1, "seed": 7, "logprobs": True, "top_logprobs": 3}
        return choices(chat_server, "Name a pet.", tenant, response_format=schema_format(schema), **fields)

    solo = ask(PET, "acme")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, [PET, FLAG, PET], ["acme", "globex", "globex"]))
    assert replies[0] == replies[2] == solo


def test_a_forced_tool_is_called_and_none_calls_nothing(chat_server):
    named = {"type": "function", "function": {"name": "get_weather"}}
    (forced,) = choices(chat_server, tools=[WEATHER], tool_choice=named)
    (call,) = forced["message"]["tool_calls"]
    assert (forced["finish_reason"], forced["message"]["content"]) == ("tool_calls", None)
    assert call["function"]["name"] == "get_weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), WEATHER["function"]["parameters"])

    (prose,) = choices(chat_server, tools=[WEATHER], tool_choice="none", max_tokens=4)
    assert prose["message"].keys() == {"role", "content", "refusal"}
    assert prose["message"]["content"]


def test_the_named_tool_wins_over_the_one_that_the_prompt_asks_for(chat_server):
    named = {"type": "function", "function": {"name": "get_time"}}
    (choice,) = choices(chat_server, "Call get_weather for Oslo.", tools=[WEATHER, TIME], tool_choice=named)
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["get_time"]


def test_required_calls_some_tool_and_tokenize_counts_the_tools(chat_server):
    reply = post(chat_server, tools=[WEATHER, TIME], tool_choice="required", parallel_tool_calls=False).json()
    assert len(reply["choices"][0]["message"]["tool_calls"]) == 1
    body = {"messages": [{"role": "user", "content": "Good morning"}], "tools": [WEATHER, TIME]}
    assert chat_server.post("/tokenize", body).json()["count"] == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "string", "pattern": "secret([a-z"}, "unclosed character class"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"secret": {"not": {}}}}, "keyword not"),
        ({"type": "string", "format": "secret"}, "format"),
        ({"oneOf": [{"type": "string"}, {"minLength": 1}]}, "oneOf"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "no value"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ({"$ref": "secret.json"}, "same schema"),
        ({"$ref": "#/$defs/secret"}, "points at nothing"),
        ({"$ref": "#"}, "no value"),
        ({"type": "secret"}, "type"),
        ({"required": "secret"}, "doesn't allow"),
        (nested(32), "32 schemas deep"),
        (nested(400), "32 schemas deep"),
        ({"description": "a" * 262_144}, "262144 bytes"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_event(chat_server, schema, reason):
    response = post(chat_server, response_format=schema_format(schema), stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_schema", "response_format")
    assert reason in error["message"]
    assert "secret" not in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": [TIME], "tool_choice": {"type": "function", "function": {"name": "other"}}},
            "tool_choice",
        ),
        ({"tools": [TIME, TIME]}, "tools"),
        ({"tools": [tool(f"f{n}") for n in range(129)]}, "tools"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [tool("f", a={"not": {}})], "tool_choice": "required"}, "tools"),
        ({"tools": [tool("f", strict=True, a={"not": {}})]}, "tools"),
        ({"tools": [TIME], "tool_choice": "required", "stop": "}"}, "stop"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 9}, "min_tokens"),
        ({"response_format": {"type": "regex"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {}}},
            "response_format.json_schema.schema",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat_server, fields, param):
    response = post(chat_server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_schema_that_fails_in_mid_reply_ends_it_with_an_error(chat_server):
    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1200)}}
    schema = {"type": "object", "properties": {"inner": wide}, "required": ["inner"]}
    response = post(chat_server, response_format=schema_format(schema), stream=True)
    *chunks, last = (
        json.loads(event.removeprefix("data: ")) for event in response.text.strip().split("\n\n")
    )
    assert "too complex" in last["error"]["message"]
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
