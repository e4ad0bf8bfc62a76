"""The one rule for fields, in each protocol: honoured, ignored and named, or refused all at once."""

import pytest
from pydantic import ValidationError

from partywall.config.models import ModelConfig
from partywall.core.errors import InvalidRequest
from tests.support.families import TIME, tool
from tests.support.protocols import CHAT, HELLO, MESSAGES, PATHS, RESPONSES, body_for, hello, ignored, refusal
from tests.support.scripted import scripted

TEXT = {"type": "text", "text": "a"}
REPLIED = {"role": "assistant", "content": "a"}


@pytest.fixture
async def model(tokenizer):
    async with scripted(tokenizer, "hermes", "Hi") as model:
        yield model


async def test_a_plain_request_has_nothing_ignored(model):
    for path in PATHS:
        response = await model.http.post(path, json=hello(path, temperature=0, anything=None, best_of=1))
        assert "x-partywall-ignored" not in response.headers
        assert response.status_code == 200


async def test_hints_are_served_and_named_streamed_or_not(model):
    cases = [
        (CHAT, {"prediction": {"content": "a"}, "verbosity": "low", "priority": 3, "store": True}, None),
        (CHAT, {"reasoning_effort": "none", "metadata": {"a": 1}, "prompt_cache_retention": "24h"}, None),
        (
            CHAT,
            {"messages": [REPLIED | {"reasoning": "b", "provider_specific_fields": {}}, *HELLO]},
            {"messages.provider_specific_fields"},
        ),
        (
            CHAT,
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs.enable_thinking"},
        ),
        (RESPONSES, {"client_metadata": {}, "service_tier": "flex", "max_tool_calls": 1}, None),
        (
            RESPONSES,
            {"text": {"verbosity": "low"}, "reasoning": {"effort": "low"}},
            {"text.verbosity", "reasoning.effort"},
        ),
        (RESPONSES, {"include": ["reasoning.encrypted_content"]}, {"include.reasoning.encrypted_content"}),
        (RESPONSES, {"tools": [{"type": "web_search", "filters": {}}]}, {"tools.web_search"}),
        (MESSAGES, {"context_management": {}, "thinking": {"type": "adaptive"}}, None),
        (MESSAGES, {"system": [TEXT | {"cache_control": {"type": "ephemeral"}}]}, {"system.cache_control"}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, {"tools.web_search_20250305"}),
    ]
    for path, fields, names in cases:
        for stream in (False, True):
            response = await model.http.post(path, json=hello(path, stream=stream) | fields)
            assert ignored(response) == (names or set(fields))


async def test_a_retention_within_the_ttl_is_honoured_and_nonsense_is_refused(model):
    def ask(retention):
        return model.http.post(CHAT, json=hello(CHAT, prompt_cache_retention=retention))

    assert ignored(await ask("in_memory")) == set()
    assert "prompt_cache_retention" in refusal(await ask("banana"))
    model.server.tenancy.store.set_tenant("acme", cache_ttl=86_400)
    await model.server.tenancy.directory.catch_up()
    assert ignored(await ask("24h")) == set()


@pytest.mark.parametrize("path", PATHS)
async def test_one_400_names_every_refused_field_and_nothing_runs(model, path):
    fields = {"temprature": 0, "stream_options": {"mystery": 1}, "ignore_eos": True, "stream": True}
    message = refusal(
        await model.http.post(path, json=body_for(path, HELLO, schema={"type": "object"}) | fields)
    )
    assert all(name in message for name in ("temprature", "stream_options.mystery", "ignore_eos"))
    assert not hasattr(model, "job")


async def test_what_the_backend_refuses_is_in_the_same_400(model):
    def generate(admitted):
        raise InvalidRequest("This engine can't honour logit_bias.", param="logit_bias")

    model.generate = generate
    for path in PATHS:
        message = refusal(await model.http.post(path, json=hello(path, logit_bias={"5": 1}, mystery=1)))
        assert "logit_bias" in message
        assert "mystery" in message


async def test_a_misspelling_is_named_beside_the_error_that_it_causes(model):
    missing = await model.http.post(CHAT, json={"mesages": HELLO})
    assert refusal(missing) == "The field mesages is not supported. messages: Field required."
    long = {"messages": [{"role": "user", "content": "a" * 5000}], "truncate_prompt_token": -1}
    assert "The field truncate_prompt_token is" in refusal(await model.http.post(CHAT, json=long))


async def test_bad_values_are_in_the_same_400(model):
    image = [{"role": "user", "content": [{"type": "image_url"}]}]
    body = {"messages": image, "stream_options": {"q": 1}, "top_p": 7, "temperature": -1}
    message = refusal(await model.http.post(CHAT, json=body))
    assert all(words in message for words in ("no images", "stream_options.q", "top_p", "temperature"))


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (
            RESPONSES,
            {"tools": [TIME]},
            "tools[0].name: Field required, in an object that has type, function.",
        ),
        (MESSAGES, {"tools": [TIME]}, "a tool has a name and an input_schema"),
        (MESSAGES, {"tool_choice": "auto"}, "tool_choice: Input should be an object."),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "grammar and structural_tag are not supported"),
    ],
)
async def test_another_protocols_form_is_explained(model, path, fields, words):
    assert words in refusal(await model.http.post(path, json=hello(path) | fields))


async def test_routes_with_no_backend_refuse_unknown_fields_too(model):
    bodies = {
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/v1/messages/count_tokens": {"messages": HELLO},
        "/v1/responses/input_tokens": {"input": "a"},
    }
    for path, body in bodies.items():
        assert "mystery" in refusal(await model.http.post(path, json=body | {"mystery": 1}))
    assert "mystery" in refusal(await model.http.get("/v1/responses/resp_a?mystery=1"))


async def test_a_stray_field_is_named_and_not_its_valid_neighbour(model):
    stray = {"type": "json_schema", "json_schema": {"schema": {}}, "strict": True}
    response = await model.http.post(CHAT, json=hello(CHAT, response_format=stray))
    assert response.json()["error"]["param"] == "response_format.strict"
    wrong = {"messages": [{"role": "user", "content": [{"type": "refusal", "refusal": 5}]}]}
    response = await model.http.post(CHAT, json=wrong)
    assert response.json()["error"]["param"] == "messages[0].content[0].refusal"


async def test_errors_use_the_protocols_own_names(model):
    bad_schema = {"not": {}}
    for path, name in (
        (CHAT, "response_format"),
        (RESPONSES, "text.format"),
        (MESSAGES, "output_config.format"),
    ):
        assert f"in {name} " in refusal(
            await model.http.post(path, json=body_for(path, HELLO, schema=bad_schema))
        )
    long = await model.http.post(RESPONSES, json={"input": "a" * 5000})
    assert (long.json()["error"]["param"], "However, input has" in refusal(long)) == ("input", True)
    stopped = body_for(MESSAGES, HELLO, [TIME], "required") | {"stop_sequences": ["}"]}
    assert refusal(await model.http.post(MESSAGES, json=stopped)).startswith("stop_sequences can't")


@pytest.mark.parametrize(
    ("path", "part", "kind"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "a"}}, "images"),
        (CHAT, {"type": "input_audio", "input_audio": {}}, "audio"),
        (RESPONSES, {"type": "input_image", "image_url": "a"}, "images"),
        (RESPONSES, {"type": "input_file", "file_id": "a"}, "files"),
        (MESSAGES, {"type": "image", "source": {}}, "images"),
    ],
)
async def test_media_is_refused_in_so_many_words(model, path, part, kind):
    field = "input" if path == RESPONSES else "messages"
    response = await model.http.post(
        path, json=hello(path) | {field: [{"role": "user", "content": [TEXT, part]}]}
    )
    assert refusal(response) == f"{field}[0].content[1]: this model takes no {kind}, only text."


async def test_a_key_on_a_message_that_would_change_the_result_is_refused(model):
    called = REPLIED | {"function_call": {"name": "f", "arguments": "{}"}}
    assert "messages[0].function_call" in refusal(await model.http.post(CHAT, json={"messages": [called]}))


async def test_the_header_and_the_error_are_bounded_and_clean(model):
    keys = {f"\r\nx: é,{n}{'k' * 500}": 1 for n in range(1000)}
    response = await model.http.post(CHAT, json={"messages": [HELLO[0] | keys]})
    names = response.headers["x-partywall-ignored"].split(", ")
    assert (len(names), names[0][:16], names[-1]) == (33, "messages.__x____", "...")
    assert max(map(len, names)) == 64
    message = refusal(await model.http.post(CHAT, json={"messages": HELLO} | keys))
    assert (message.count("not supported"), message.endswith("There are more.")) == (32, True)


async def test_an_operator_may_have_more_fields_ignored_for_one_model(tokenizer):
    listed = ["vendor_flag", "logit_bias", "tools.function.strict"]
    body = body_for(CHAT, HELLO, [tool("f", strict=True)]) | {"vendor_flag": 1, "logit_bias": {"5": 1}}
    async with scripted(tokenizer, "hermes", ignore_fields=listed) as model:
        assert ignored(await model.http.post(CHAT, json=body)) == set(listed)
        assert (model.job.sampling.logit_bias, model.job.constraint) == ({}, None)
        assert ignored(await model.http.post(CHAT, json=hello(CHAT))) == set()
        await model.server.upkeep.add(model.served_as("other", "hermes"))
        assert "vendor_flag" in refusal(await model.http.post(CHAT, json=body | {"model": "other"}))


@pytest.mark.parametrize(
    "name", ["cache_salt", "prompt_cache_key", "user", "safety_identifier", "metadata", "metadata.user_id"]
)
def test_a_field_that_narrows_a_scope_can_never_be_ignored(name):
    with pytest.raises(ValidationError, match="narrows a scope"):
        ModelConfig(source="m", ignore_fields=[name])


async def test_each_unknown_template_option_is_in_the_same_400(model):
    fields = {
        "chat_template_kwargs": {"aa": 1, "bb": 2},
        "stop": "a",
        "response_format": {"type": "json_object"},
    }
    message = refusal(await model.http.post(CHAT, json=hello(CHAT) | fields))
    assert all(words in message for words in ("'aa'", "'bb'", "stop can't"))


@pytest.mark.parametrize(("path", "key", "value"), [(CHAT, "prefix", True), (MESSAGES, "tool_calls", [{}])])
async def test_a_key_that_would_change_what_a_message_means_is_refused(model, path, key, value):
    body = hello(path)
    body["messages"] = [*body["messages"], {"role": "assistant", "content": "It is", key: value}]
    assert f"messages[1].{key} is not supported" in refusal(await model.http.post(path, json=body))


async def test_a_schemas_description_is_named(model):
    described = {
        "type": "json_schema",
        "json_schema": {"description": "A place", "schema": {"type": "object"}},
    }
    response = await model.http.post(CHAT, json=hello(CHAT) | {"response_format": described})
    assert ignored(response) == {"response_format.json_schema.description"}
