"""Each of our chat protocols reaches each provider's API, through the official clients."""

import json
from dataclasses import replace

import pytest
from anthropic.types import RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import BaseModel, TypeAdapter

from tests.support.provider import PROVIDER_ID, Answer, _as_anthropic, _as_openai, marker_of
from tests.system.providers.shapes import (
    APIS,
    CITY,
    CITY_FORMAT,
    DECLARED,
    HELLO,
    MESSAGES,
    PNG,
    RESPONSES,
    TOOLS,
    WEATHER,
    chat,
)

ARGUMENTS = '{"city": "Paris"}'
CALLING = Answer("Let me look.", thinking="They want weather.", redacted="sealed", calls=[(0, ARGUMENTS)])


class Place(BaseModel):
    city: str


def by_chat(server, model, stream):
    """Yields the reply's text, reasoning and call. Then sends the call's result."""
    client, asked = (
        server.openai().chat.completions,
        {"model": model, "tools": TOOLS, "reasoning_effort": "high"},
    )
    if stream:
        with client.stream(messages=HELLO, **asked) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = client.create(messages=HELLO, **asked).choices[0].message
    (call,) = message.tool_calls
    yield message.content, message.reasoning_content, call.function.name, call.function.arguments, call.id
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    yield client.create(messages=[*HELLO, message, result], **asked).choices[0].message.content


def by_responses(server, model, stream, kept=False):
    client = server.openai().responses
    asked = {"model": model, "tools": [{"type": "function", **WEATHER}], "reasoning": {"effort": "high"}}
    if stream:
        with client.stream(input=HELLO, **asked) as events:
            reply = events.get_final_response()
    else:
        reply = client.create(input=HELLO, **asked)
    call = reply.output[-1]
    yield reply.output_text, reply.output[0].content[0].text, call.name, call.arguments, call.call_id
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    if kept:
        yield client.create(previous_response_id=reply.id, input=[result], **asked).output_text
    else:
        yield client.create(input=[*HELLO, *reply.output, result], **asked).output_text


def by_kept_responses(server, model, stream):
    return by_responses(server, model, stream, kept=True)


def by_messages(server, model, stream):
    client = server.anthropic.messages
    tools = [{"name": "get_weather", "description": "Looks it up.", "input_schema": CITY}]
    asked = {"model": model, "max_tokens": 2000, "tools": tools, "output_config": {"effort": "high"}}
    if stream:
        with client.stream(messages=HELLO, **asked) as events:
            reply = events.get_final_message()
    else:
        reply = client.create(messages=HELLO, **asked)
    assert reply.stop_reason == "tool_use"
    thinking, *_, call = reply.content
    (text,) = [block for block in reply.content if block.type == "text"]
    yield text.text, thinking.thinking, call.name, json.dumps(call.input), call.id
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    yield client.create(messages=turns, **asked).content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", [by_chat, by_responses, by_kept_responses, by_messages])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_loop_with_reasoning(server, provider, api, client, stream):
    provider.answer(CALLING, Answer("It is sunny."))
    (*first, call_id), second = client(server, api, stream)
    assert first == ["Let me look.", "They want weather.", "get_weather", ARGUMENTS]
    assert second == "It is sunny."
    assert PROVIDER_ID not in call_id

    sent, name = provider.last, f"{marker_of(provider.last)}_get_weather"
    *_, turn, result = sent["messages"]
    if api == "openai":
        assert sent["reasoning_effort"] == "high"
        assert (turn["content"], turn["reasoning_content"]) == ("Let me look.", "They want weather.")
        assert turn["tool_calls"][0]["function"]["name"] == name
        assert result == {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Sunny"}
    else:
        assert (sent["thinking"]["type"], sent["output_config"]) == ("adaptive", {"effort": "high"})
        assert turn["content"] == [
            {"type": "thinking", "thinking": "They want weather.", "signature": "signed:They want weather."},
            {"type": "redacted_thinking", "data": "sealed"},
            {"type": "text", "text": "Let me look."},
            {"type": "tool_use", "id": call_id, "name": name, "input": {"city": "Paris"}},
        ]
        assert result["content"][0]["tool_use_id"] == call_id


@pytest.mark.parametrize("client", [by_chat, by_responses, by_kept_responses, by_messages])
def test_thinking_goes_back_where_it_stood(server, provider, client):
    provider.answer(replace(CALLING, redacted="", thinks_again=True))
    assert list(client(server, "anthropic", stream=True))[-1] == "ok"
    blocks = provider.last["messages"][-2]["content"]
    assert [block.get("signature", block["type"]) for block in blocks] == [
        "signed:They want weather.",
        "text",
        f"before:{ARGUMENTS}",
        "tool_use",
    ]


@pytest.mark.parametrize("api", APIS)
def test_each_protocol_gets_the_value_of_its_schema(server, provider, api):
    provider.answer(*[Answer('{ "MARKER" : {"city": "Paris"}\n}\n')] * 3)
    client = server.openai()
    parsed = [
        client.chat.completions.parse(model=api, messages=HELLO, response_format=Place)
        .choices[0]
        .message.parsed,
        client.responses.parse(model=api, input="Hello", text_format=Place).output_parsed,
        server.anthropic.messages.parse(
            model=api, max_tokens=50, messages=HELLO, output_format=Place
        ).parsed_output,
    ]
    assert parsed == [Place(city="Paris")] * 3
    assert api != "openai" or all(
        sent["response_format"]["json_schema"]["strict"] for sent in provider.requests
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "asked", [{"tool_choice": "required", "response_format": CITY_FORMAT}, {"stop": ["END"]}]
)
def test_what_is_sent_has_only_the_members_of_the_official_client(server, provider, api, asked):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    call = {"id": "a:1", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    messages = [
        {"role": "developer", "content": DECLARED},
        {"role": "user", "content": [{"type": "text", "text": "Where?"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a:1", "content": "Sunny"},
    ]
    provider.answer(Answer(calls=[(0, ARGUMENTS)]))
    private = {"user": "ann", "prompt_cache_key": "ann", "cache_salt": "ann", "metadata": {"name": "ann"}}
    tools = {"tools": TOOLS, "parallel_tool_calls": False}
    response = chat(server, api, messages, reasoning_effort="low", **tools, **asked, **private)
    assert response.status_code == 200, response.text
    assert "ann" not in json.dumps(provider.last).replace(marker_of(provider.last), "")
    assert server.keys["acme"] not in str(provider.headers)
    types = TypeAdapter(CompletionCreateParamsStreaming if api == "openai" else MessageCreateParamsStreaming)
    assert _plain(types.validate_python(provider.last)) == provider.last  # it drops what it doesn't know


def _plain(value):
    """Pydantic validates an iterable only as it is read."""
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    return value if isinstance(value, str | int | float | None) else [_plain(item) for item in value]


def test_the_stand_in_sends_what_the_official_clients_expect():
    body = {"tools": [{"name": "f", "function": {"name": "f"}}]}
    for speak, kind in ((_as_openai, ChatCompletionChunk), (_as_anthropic, RawMessageStreamEvent)):
        events = list(speak(body, CALLING, 9, 4, 2))
        assert [TypeAdapter(kind).validate_python(event).to_dict() for event in events] == events


def test_only_the_sampling_fields_that_were_stated_are_sent(server, provider):
    chat(server, "openai")
    chat(server, "openai", temperature=1, seed=3, logit_bias={"5": 1})
    bare, stated = provider.requests
    assert bare.keys() == {"model", "messages", "max_tokens", "stream", "stream_options"}
    assert stated == bare | {"temperature": 1, "seed": 3, "logit_bias": {"5": 1}}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("openai", {"top_k": 3}),
        ("openai", {"n": 2}),
        ("openai", {"logprobs": True}),
        ("openai", {"truncate_prompt_tokens": 5}),
        ("openai", {"add_generation_prompt": False}),
        ("openai", {"structured_outputs": {"regex": "a"}}),
        ("openai", {"chat_template_kwargs": {"model_identity": "mine"}}),
        ("openai", {"chat_template_kwargs": {"enable_thinking": "mine"}}),
        ("anthropic", {"seed": 1}),
        ("anthropic", {"response_format": {"type": "json_object"}}),
        ("anthropic", {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}),
    ],
)
def test_a_field_that_would_be_dropped_is_refused(server, provider, api, fields):
    response = chat(server, api, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
    assert not provider.requests


def test_what_an_api_has_no_place_for_is_named(server, provider):
    turns = [{**HELLO[0], "name": "ann"}, {"role": "assistant", "content": "Hi", "reasoning": "Hm."}]
    response = chat(server, "anthropic", [*turns, {"role": "system", "content": "Be brief."}, *HELLO])
    assert response.headers["x-partywall-ignored"] == "messages.name, messages.reasoning, messages.role"
    signed = {"type": "thinking", "thinking": "Hm.", "signature": "theirs"}
    body = {"max_tokens": 9, "messages": [*HELLO, {"role": "assistant", "content": [signed]}, *HELLO]}
    assert "x-partywall-ignored" not in server.post(MESSAGES, {"model": "anthropic", **body}).headers
    assert (
        server.post(MESSAGES, {"model": "openai", **body}).headers["x-partywall-ignored"]
        == "messages.content.signature"
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
    ],
)
def test_a_route_that_needs_a_tokenizer_says_so(server, path, body):
    response = server.post(path, {"model": "openai", **body})
    assert response.status_code == 400
    assert "whose tokenizer this server doesn't have" in response.text


def delta(**members):
    return {"choices": [{"delta": members}]}


ENDING = [{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}]


def test_calls_that_come_mixed_are_sorted_out(server, provider):
    pieces = [
        (0, "get_weather", '{"city"'),
        (1, "get_weather", '{"city"'),
        (0, None, ':"A"}'),
        (1, None, ':"B"}'),
        (2, "made_up", ""),
    ]
    events = [
        delta(tool_calls=[{"index": n, "function": {"name": name, "arguments": text}}])
        for n, name, text in pieces
    ]
    provider.answer(Answer(events=events + ENDING))
    output = server.post(
        RESPONSES, {"model": "salted", "input": "Hi", "tools": [{"type": "function", **WEATHER}]}
    ).json()["output"]
    calls = [(item["name"], item["arguments"], item["status"]) for item in output]
    assert calls == [
        ("get_weather", '{"city":"A"}', "completed"),
        ("get_weather", '{"city":"B"}', "completed"),
        ("made_up", "{}", "completed"),
    ]


def test_gemini_gets_its_signature_back(server, provider):
    """It numbers no call, and says "stop" after one."""
    signature = {"google": {"thought_signature": "EjQK"}}
    function = {"name": "get_weather", "arguments": ARGUMENTS}
    calls = [{"id": "a", "function": function, "extra_content": signature}, {"id": "b", "function": function}]
    provider.answer(Answer(events=[delta(tool_calls=calls), *ENDING]))
    (choice,) = chat(server, "salted", tools=TOOLS).json()["choices"]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 2)
    chat(server, "salted", [*HELLO, choice["message"]], tools=TOOLS)
    assert [call.get("extra_content") for call in provider.last["messages"][1]["tool_calls"]] == [
        signature,
        None,
    ]


def test_embeddings_come_in_the_order_of_their_inputs(server, provider):
    reply = server.openai().embeddings.create(model="vectors", input=["a", "b c"], dimensions=2)
    assert [each.embedding for each in reply.data] == [[1, 1], [3, 3]]
    assert reply.usage.prompt_tokens == 3
    assert provider.last == {"model": "text-embedding", "input": ["a", "b c"], "dimensions": 2}
