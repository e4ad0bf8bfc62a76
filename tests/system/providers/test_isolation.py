"""What two tenants can and can't learn of each other through one account."""

import base64
import json
import secrets

import pytest

from tests.support.provider import BREAKPOINT, Answer, laid_out, marker_of
from tests.system.providers.shapes import (
    APIS,
    CITY_FORMAT,
    DECLARED,
    FOR_ACME,
    HELLO,
    MESSAGES,
    PNG,
    RESPONSES,
    TOOLS,
    WEATHER,
    chat,
)


def secret_in(part):
    text = " ".join(secrets.token_hex(4) for _ in range(200))
    schema = {"type": "object", "description": text}
    return {
        "messages": {"messages": [{"role": "user", "content": text}]},
        "tools": {"tools": [{"type": "function", "function": {"name": "f", "description": text}}]},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    }[part]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def with_system(text):
    return [{"role": "system", "content": text}, *HELLO]


@pytest.mark.parametrize(
    ("model", "part"),
    [(api, part) for api in APIS for part in ("messages", "tools", "schema")]
    + [("salted", "messages"), ("salted", "tools")],
)
def test_a_right_guess_hits_only_for_its_own_scope(server, provider, model, part):
    provider.answer(*[Answer('{"MARKER": {}}')] * 4)
    fields = secret_in(part)
    senders = [{"tenant": "acme"}, {"tenant": "globex"}, {"cache_salt": "narrower"}, {"tenant": "acme"}]
    *others, repeat = (cached(chat(server, model, **fields, **sender)) for sender in senders)
    assert others == [0, 0, 0]
    assert repeat >= 192


@pytest.mark.parametrize("api", APIS)
def test_a_new_tenants_first_request_hits_the_prefix_that_it_may_read(server, provider, tenant, api):
    new = tenant()
    assert cached(chat(server, api, with_system(f"{DECLARED} My name is Ann."), new)) == 128
    assert cached(chat(server, api, with_system(FOR_ACME), "acme")) == 128
    assert cached(chat(server, api, with_system(FOR_ACME), new)) == 0
    assert cached(chat(server, api, with_system(DECLARED.rpartition(" ")[0]), new)) == 0


@pytest.mark.parametrize("api", APIS)
def test_a_marker_that_has_leaked_opens_nothing(server, provider, api):
    secret = secret_in("messages")["messages"]
    chat(server, api, [{"role": "system", "content": DECLARED}, *secret])
    forged = f"{DECLARED}\n\n<session>{marker_of(provider.last)}</session>"
    assert cached(chat(server, api, [{"role": "system", "content": forged}, *secret], "globex")) == 128


def test_the_marker_is_disclosed(server, provider):
    provider.answer(Answer("{}"))
    response = chat(server, "openai", tools=TOOLS, response_format=CITY_FORMAT)
    assert response.headers["x-partywall-marker"] == "messages, tools, schema"
    assert "isolated by a marker, which the gateway adds" in server.output
    assert "shared prefix 0: 128 tokens are shared with all tenants" in server.output
    assert marker_of(provider.last) not in server.output


def test_a_field_leaves_the_prompt_untouched(server, provider):
    response = chat(server, "salted", tools=TOOLS, cache_salt="theirs")
    assert (provider.last["messages"], provider.last["tools"]) == (HELLO, TOOLS)
    assert len(provider.last["cache_salt"]) == 64
    assert "x-partywall-marker" not in response.headers
    assert provider.last["cache_salt"] not in response.text + server.output


@pytest.mark.parametrize("api", APIS)
def test_the_marker_never_comes_back(server, provider, api):
    provider.answer(Answer("I use MARKER_get_weather.", calls=[(0, '{"city": "<session>MARKER</session>"}')]))
    message = chat(server, api, tools=TOOLS).json()["choices"][0]["message"]
    assert message["content"] == "I use get_weather."
    assert message["tool_calls"][0]["function"] == {"name": "get_weather", "arguments": '{"city": ""}'}


def test_the_gateway_owns_the_breakpoints(server, provider, tenant):
    def words_before_breakpoints():
        tokens = list(laid_out([provider.last["system"], provider.last["messages"]]))
        return [tokens[place - 1] for place, token in enumerate(tokens) if token is BREAKPOINT]

    def block(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]

    turns = [{"role": ("user", "assistant")[n % 2], "content": block(f"turn{n}")} for n in range(7)]
    body = {"model": "anthropic", "max_tokens": 9, "system": block(f"{DECLARED} Mine"), "messages": turns}
    usage = server.post(MESSAGES, body).json()["usage"]
    assert words_before_breakpoints() == ["rule127", "Mine", "turn4", "turn6"]
    assert "1h" not in json.dumps(provider.last)
    assert (
        usage["cache_read_input_tokens"],
        usage["cache_creation_input_tokens"],
        usage["input_tokens"],
    ) == (128, 9, 0)

    server.post(MESSAGES, body, tenant("--cache-tokens", "0"))  # whose writes nobody could ever hit
    assert words_before_breakpoints() == ["rule127"]


def test_openai_is_given_a_breakpoint_only_if_its_model_takes_one(server, provider):
    for model in ("openai", "careful"):
        chat(server, model, with_system(DECLARED))
    plain, explicit = (sent["messages"][0]["content"] for sent in provider.requests)
    assert plain.startswith(DECLARED)
    assert explicit[0] == {"type": "text", "text": DECLARED, "prompt_cache_breakpoint": {"mode": "explicit"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": CITY_FORMAT}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {**WEATHER, "strict": True}}]}, "tools.strict"),
    ],
)
def test_a_grammar_needs_the_operators_acceptance(server, provider, fields, param):
    error = chat(server, "careful", **fields).json()["error"]
    assert error["param"] == param
    assert "accept_shared_grammar_cache" in error["message"]
    assert not provider.requests


def test_a_schema_cannot_have_the_provider_fetch_another(server, provider):
    remote = {"type": "json_schema", "json_schema": {"schema": {"$ref": f"{provider.url}/schema"}}}
    assert chat(server, "openai", response_format=remote).json()["error"]["code"] == "invalid_schema"


def picture(url, **more):
    parts = [{"type": "text", "text": "Before"}, {"type": "image_url", "image_url": {"url": url}, **more}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "After"}]}]


INLINE = f"data:image/png;base64,{PNG}"


def test_an_image_keeps_its_place_from_each_protocol(server, provider):
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    before, _, after = picture(INLINE)[0]["content"]
    for api in APIS:
        provider.answer()
        chat(server, api, picture(INLINE))
        parts = [before, {"type": "input_image", "image_url": INLINE}, after]
        server.post(RESPONSES, {"model": api, "input": [{"role": "user", "content": parts}]})
        parts = [before, {"type": "image", "source": source}, after]
        server.post(
            MESSAGES, {"model": api, "max_tokens": 9, "messages": [{"role": "user", "content": parts}]}
        )
        expected = picture(INLINE)[0]["content"]
        if api == "anthropic":
            expected = [*parts[:2], after | {"cache_control": {"type": "ephemeral"}}]
        assert [sent["messages"][-1]["content"] for sent in provider.requests] == [expected] * 3


def test_an_image_in_a_tools_result_follows_it_where_a_result_is_only_text(server, provider):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here"}, image]}
    server.post(
        MESSAGES, {"model": "openai", "max_tokens": 9, "messages": [{"role": "user", "content": [result]}]}
    )
    assert provider.last["messages"][1:] == [
        {"role": "tool", "content": "Here", "tool_call_id": "a"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": INLINE}}]},
    ]


def test_on_vllm_an_images_uuid_is_its_scopes_own(server, provider):
    other = "data:image/png;base64,AAAA"
    for url, tenant in ((INLINE, "acme"), (INLINE, "acme"), (INLINE, "globex"), (other, "acme")):
        chat(server, "salted", picture(url, uuid="chosen"), tenant)
    uuids = [sent["messages"][0]["content"][1]["uuid"] for sent in provider.requests]
    assert uuids[0] == uuids[1]
    assert len({*uuids, "chosen"}) == 4


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (picture("http://127.0.0.1:9/cat.png"), "is not inline"),
        (picture("data:image/svg+xml;base64,AAAA"), "of the type image/png"),
        (picture("data:image/png;base64,A?AA"), "not valid base64"),
        (picture("data:image/png;base64," + base64.b64encode(bytes(5 * 2**20 + 1)).decode()), "to 5 MiB"),
        (picture(INLINE) * 101, "at most 100 images"),
        ([{**picture(INLINE)[0], "role": "system"}], "not in a user's message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_outside_the_limits_is_refused(server, provider, messages, cause):
    response = chat(server, "openai", messages)
    assert (response.status_code, provider.requests) == (400, [])
    assert cause in response.json()["error"]["message"]
