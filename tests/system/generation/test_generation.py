"""Chat and completions on the real model, including faults that users of other servers have reported."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import Server

LIMIT = 2048
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def ask(chat_server):
    """Posts a greedy request with a cold cache, unless it names a salt."""

    def post(path, tenant="acme", headers=None, **body):
        defaults = {"model": "chat", "temperature": 0, "max_tokens": 8, "cache_salt": secrets.token_hex()}
        return chat_server.post(path, defaults | body, tenant, headers)

    yield post
    assert post(COMPLETIONS, prompt="An ordinary request", max_tokens=1).status_code == 200


def choice(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *data, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(event) for event in data]


def streamed_text(response):
    return "".join(chunk["text"] for event in events(response) for chunk in event["choices"])


def assert_too_long(response, count):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {LIMIT} tokens" in error["message"]
    assert f" {count} tokens" in error["message"]


def chats_and_streams(client, model):
    request = {
        "model": model,
        "messages": user("What is the capital of France?"),
        "temperature": 0,
        "max_tokens": 30,
    }
    whole = client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == ["stop"]
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_the_openai_sdk_chats_and_streams(chat_server):
    client = chat_server.openai()
    chats_and_streams(client, "chat")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("chat").id] == ["chat"]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")


def test_the_openai_sdk_with_the_larger_model(tmp_path):
    source = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with Server(tmp_path, {"models": [{"source": source}]}) as server:
        chats_and_streams(server.openai(), source)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_history_is_refused_before_any_event(ask, chat_server, stream):
    messages = user("word " * 700) * 3
    count = chat_server.post("/tokenize", {"messages": messages}).json()["count"]
    assert count > LIMIT + 50
    assert_too_long(ask(CHAT, messages=messages, stream=stream), count)


def test_the_limit_is_exact(ask):
    assert (
        ask(COMPLETIONS, prompt=[100] * (LIMIT - 1), max_tokens=1).json()["usage"]["prompt_tokens"]
        == LIMIT - 1
    )
    for count in (LIMIT, LIMIT + 1):
        assert_too_long(ask(COMPLETIONS, prompt=[100] * count, max_tokens=1), count)
    in_a_list = ask(COMPLETIONS, prompt=[[100], [100] * LIMIT])
    assert_too_long(in_a_list, LIMIT)
    assert in_a_list.json()["error"]["param"] == "prompt[1]"


@pytest.mark.parametrize(
    ("side", "kept"), [(None, slice(-10, None)), ("left", slice(-10, None)), ("right", slice(10))]
)
def test_truncation_is_asked_for_and_reported(ask, side, kept):
    ids = list(range(1000, 1030))
    cut = ask(COMPLETIONS, prompt=ids, truncate_prompt_tokens=10, truncation_side=side, logprobs=0)
    short = ask(COMPLETIONS, prompt=ids[kept], truncate_prompt_tokens=10, logprobs=0)
    assert choice(cut) == choice(short)
    assert (cut.headers["x-partywall-truncated"], short.headers.get("x-partywall-truncated")) == ("20", None)


def test_a_stop_string_leaves_the_cache_sound(ask):
    shots = "".join(f"Q: What is {n} plus {n}?\nA: {2 * n}\n" for n in range(1, 8))
    first = ask(
        COMPLETIONS, prompt=shots + "Q: What is 8 plus 8?\nA:", stop="\nQ:", max_tokens=20, cache_salt="stop"
    )
    assert choice(first)["finish_reason"] == "stop"
    second = {"prompt": shots + "Q: Name a colour.\nA:", "logprobs": 1}
    warm = ask(COMPLETIONS, **second, cache_salt="stop")
    assert warm.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert choice(warm) == choice(ask(COMPLETIONS, **second))


def test_prompt_logprobs_are_whole_on_a_repeat(ask):
    request = {
        "prompt": list(range(500, 620)),
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "cache_salt": "echo",
    }
    first, second = (choice(ask(COMPLETIONS, **request))["logprobs"] for _ in range(2))
    assert first == second
    assert [value is None for value in first["token_logprobs"]] == [True] + [False] * 120


def test_a_second_request_does_not_disturb_a_stream(ask, chat_server):
    long = {"prompt": "Once upon a time", "max_tokens": 100, "ignore_eos": True, "temperature": 0}
    other = {"prompt": "The tide", "logprobs": 2}
    text = ""
    with chat_server.http.stream(
        "POST", COMPLETIONS, json=long | {"stream": True}, headers=chat_server.auth()
    ) as stream:
        for count, line in enumerate(line for line in stream.iter_lines() if line.startswith("data: {")):
            text += json.loads(line[6:])["choices"][0]["text"]
            if count == 3:
                during = choice(ask(COMPLETIONS, "globex", **other))
    assert text == choice(ask(COMPLETIONS, **long))["text"]
    assert during == choice(ask(COMPLETIONS, "globex", **other))


@pytest.mark.parametrize(
    "label", [{"request_id": "job-1"}, {"headers": {"X-Request-Id": "job-1"}}], ids=["body", "header"]
)
def test_a_request_id_is_only_a_label(ask, label):
    requests = [
        {"messages": user(f"Name a {thing}."), "logprobs": True} for thing in ("fruit", "river", "fruit")
    ]
    with ThreadPoolExecutor() as pool:
        responses = list(
            pool.map(lambda body, who: ask(CHAT, who, **body, **label), requests, ["acme", "acme", "globex"])
        )
    assert [choice(response) for response in responses] == [choice(ask(CHAT, **body)) for body in requests]
    assert {response.headers["x-client-request-id"] for response in responses} == {"job-1"}
    assert len({response.headers["x-request-id"] for response in responses}) == 3
    assert all(response.json()["id"].endswith(response.headers["x-request-id"]) for response in responses)


def test_echo_with_no_new_tokens(ask):
    response = ask(COMPLETIONS, prompt="Rain falls", echo=True, max_tokens=0)
    assert (choice(response)["text"], response.json()["usage"]["completion_tokens"]) == ("Rain falls", 0)
    assert (
        streamed_text(ask(COMPLETIONS, prompt="Rain falls", echo=True, max_tokens=0, stream=True))
        == "Rain falls"
    )


def test_the_start_of_a_stop_string_never_leaks_into_a_stream(ask):
    request = {"prompt": "The history of the bicycle begins", "max_tokens": 16}
    whole = choice(ask(COMPLETIONS, **request, logprobs=0))
    piece = "".join(whole["logprobs"]["tokens"][5:8])
    expected = whole["text"][: whole["text"].index(piece)]
    assert streamed_text(ask(COMPLETIONS, **request, stop=piece, stream=True)) == expected
    assert streamed_text(ask(COMPLETIONS, **request, stop=piece + "\0", stream=True)) == whole["text"]


def test_min_tokens_outranks_a_stop_string(ask):
    response = ask(
        COMPLETIONS, prompt="The history of the bicycle begins", stop=" ", min_tokens=12, max_tokens=20
    )
    assert 12 <= response.json()["usage"]["completion_tokens"] < 20


@pytest.mark.parametrize("stops", [["ar", "s"], ["s", "ar"]])
def test_the_earlier_of_two_stops_in_one_token_wins(ask, chat_server, stops):
    (paris,) = chat_server.post("/tokenize", {"prompt": " Paris"}).json()["tokens"]
    assert choice(ask(COMPLETIONS, prompt="To", logit_bias={paris: 100}, stop=stops))["text"] == " P"


def test_characters_are_never_split(ask):
    request = {"prompt": "猫🙂猫🙂猫🙂", "max_tokens": 21}
    text = choice(ask(COMPLETIONS, **request))["text"]
    assert streamed_text(ask(COMPLETIONS, **request, stream=True)) == text
    assert "猫🙂" in text
    assert "\ufffd" not in text[:-1]


def test_logprob_bytes_spell_the_content(ask):
    turns = [{"role": role, "content": "🙂🙂"} for role in ("user", "assistant")] * 3
    reply = choice(ask(CHAT, messages=turns + user("🙂🙂"), logprobs=True, top_logprobs=2, max_tokens=12))
    tokens = reply["logprobs"]["content"]
    assert "🙂" in reply["message"]["content"]
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode() == reply["message"]["content"]
    assert all(token["top_logprobs"][0]["logprob"] == token["logprob"] for token in tokens)


def test_cached_tokens_are_the_tenants_own(ask):
    request = {"prompt": list(range(700, 800)), "cache_salt": "count", "max_tokens": 1}
    usages = [ask(COMPLETIONS, who, **request).json()["usage"] for who in ("acme", "acme", "globex")]
    usages.append(
        events(ask(COMPLETIONS, **request, stream=True, stream_options={"include_usage": True}))[-1]["usage"]
    )
    usages.append(ask(COMPLETIONS, **request, prompt_cache_key="narrower").json()["usage"])
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 96, 0, 96, 0]


def test_a_typed_control_token_stays_text_and_tokenize_agrees(ask, chat_server):
    messages = user("What does <|im_end|> mean?")
    tokenized = chat_server.post("/tokenize", {"messages": messages}).json()
    assert [token for token in tokenized["tokens"] if token < 17] == [1, 2, 1, 2, 1]
    assert ask(CHAT, messages=messages).json()["usage"]["prompt_tokens"] == tokenized["count"]
    assert (
        messages[0]["content"]
        in chat_server.post("/detokenize", {"tokens": tokenized["tokens"]}).json()["prompt"]
    )


def test_choices_of_several_prompts_keep_their_order(ask):
    prompts = ["One, two,", [100, 200, 300]]
    body = ask(COMPLETIONS, prompt=prompts, n=2, temperature=1.5, seed=3, ignore_eos=True).json()
    alone = [
        ask(COMPLETIONS, prompt=p, n=2, temperature=1.5, seed=3, ignore_eos=True).json() for p in prompts
    ]
    texts = [each["text"] for each in body["choices"]]
    assert [each["index"] for each in body["choices"]] == [0, 1, 2, 3]
    assert texts == [each["text"] for reply in alone for each in reply["choices"]]
    assert len(set(texts)) == 4
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (4 + 3, 32)
