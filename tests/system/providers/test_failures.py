"""Whatever a provider does, the status is true, and nothing of the provider's comes back."""

import pytest

from tests.support.provider import KEY, PROVIDER_ID, Answer, Failing
from tests.support.server import wait_for
from tests.system.providers.shapes import (
    APIS,
    CITY_FORMAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOOLS,
    chat,
    events_of,
)


def assert_nothing_crossed(server, response):
    shown = response.text + str(response.headers.raw)
    assert KEY not in shown + server.output
    assert PROVIDER_ID not in shown + server.output
    assert not {"x-ratelimit-remaining-tokens", "set-cookie"} & response.headers.keys()


@pytest.mark.parametrize(
    ("failing", "status", "code", "attempts"),
    [
        (Failing(401), 502, "provider_account", 1),
        (Failing(404), 502, "provider_account", 1),
        (Failing(429, members={"code": "insufficient_quota"}), 502, "provider_account", 1),
        (Failing(400, "Your credit balance is too low"), 502, "provider_account", 1),
        (Failing(400, "No tool is named 'Your credit balance is too low'"), 400, "provider_refused", 1),
        (Failing(403, members={"metadata": {"flagged_input": "a"}}), 400, "content_filter", 1),
        (Failing(429), 503, "provider_rate_limited", 3),
        (Failing(529), 503, "provider_overloaded", 3),
        (Failing(500), 502, "upstream_error", 3),
        (Failing(504), 504, "upstream_timeout", 1),
        (Failing(302), 502, "upstream_error", 1),
        (Failing(400, "prompt is too long"), 400, "context_length_exceeded", 1),
        (Failing(400, "content_filter"), 400, "content_filter", 1),
        (Failing(400, "temperature is not supported"), 400, "provider_refused", 1),
        (Answer(events=[["garbage", KEY]]), 502, "upstream_error", 3),
        (
            Answer(events=[{"error": {"type": "overloaded_error", "message": KEY}}]),
            503,
            "provider_overloaded",
            3,
        ),
        (Answer(cut_after=1), 502, "upstream_error", 3),
    ],
)
def test_a_failure_before_the_first_token_is_a_status(server, provider, failing, status, code, attempts):
    for api, stream in (("openai", True), ("anthropic", False)):
        provider.answer(*[failing] * 4)
        response = chat(server, api, stream=stream)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
        assert len(provider.requests) == attempts
        assert_nothing_crossed(server, response)


def test_a_refused_field_is_named_and_a_wrong_key_alerts(server, provider):
    provider.answer(Failing(400, "temperature is not supported"), Failing(401))
    assert chat(server, "careful").json()["error"]["param"] == "temperature"
    chat(server, "careful")
    wait_for(lambda: "careful: The provider refused the gateway's key" in server.output)


def test_silence_is_a_timeout_and_is_not_paid_for_twice(server, provider):
    provider.answer(Answer("late", hold_after=0))
    assert (chat(server, "careful").status_code, len(provider.requests)) == (504, 1)


def test_keep_alives_do_not_put_off_the_timeout(server, provider):
    provider.answer(Answer("late", hold_after=0, keep_alive={"choices": [{"delta": {"content": ""}}]}))
    assert (chat(server, "careful").status_code, len(provider.requests)) == (504, 1)


def test_an_event_is_limited_by_max_tokens(server, provider):
    provider.answer(Answer(events=[{"choices": [{"delta": {"content": "x" * 2**20}}]}]))
    assert "bytes at once" in chat(server, "openai", max_tokens=5).json()["error"]["message"]


@pytest.mark.parametrize("api", APIS)
def test_a_reply_that_is_cut_is_not_retried_and_is_no_success(server, provider, api):
    provider.answer(*[Answer("Good fences make good neighbours", cut_after=4)] * 2)
    whole, streamed = chat(server, api), chat(server, api, stream=True)
    assert (whole.status_code, len(provider.requests)) == (502, 2)
    assert events_of(streamed)[-1]["error"]["code"] == "upstream_error"
    assert_nothing_crossed(server, streamed)


def test_retry_after_is_waited_for(server, provider):
    provider.answer(Failing(429, retry_after="1"))
    response = chat(server, "openai")
    assert response.status_code == 200
    assert provider.times[1] - provider.times[0] >= 1
    assert_nothing_crossed(server, response)


def test_a_long_pause_holds_only_the_tenant_that_caused_it(server, provider, tenant):
    noisy = tenant()
    provider.answer(Failing(429, retry_after="60"))
    first, second = (chat(server, "openai", tenant=noisy) for _ in range(2))
    assert (first.status_code, second.status_code, len(provider.requests)) == (503, 503, 1)
    assert 55 <= int(second.headers["retry-after"]) <= 60
    assert chat(server, "openai").status_code == 200


@pytest.mark.parametrize(("api", "finish"), [("openai", "content_filter"), ("anthropic", "refusal")])
def test_a_content_filter_is_told_in_each_protocols_words(server, provider, api, finish):
    provider.answer(*[Answer("Well", finish=finish)] * 3)
    assert chat(server, api).json()["choices"][0]["finish_reason"] == "content_filter"
    response = server.post(RESPONSES, {"model": api, "input": "Hi"}).json()
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "content_filter"},
    )
    assert (
        server.post(MESSAGES, {"model": api, "max_tokens": 9, "messages": HELLO}).json()["stop_reason"]
        == "refusal"
    )


LONG = [{"role": "user", "content": "word " * 5000}]
# A capital, since a small letter may be held back as the start of a marker, and the request then be retried.
UNCOUNTED = [{"choices": [{"delta": {"content": "A"}, "finish_reason": "stop"}]}]


@pytest.mark.parametrize(
    ("answer", "fields", "cause"),
    [
        (Answer("Paris"), {"response_format": CITY_FORMAT}, "not the JSON"),
        (Answer('{"MARKER": {"city": "Paris"}'), {"response_format": CITY_FORMAT}, "not the JSON"),
        (Answer('{"miscopied": {"city": "Paris"}}'), {"response_format": CITY_FORMAT}, "not the JSON"),
        (Answer('{"a": NaN}'), {"response_format": {"type": "json_object"}}, "not the JSON"),
        (Answer("[]"), {"response_format": {"type": "json_object"}}, "not the JSON"),
        (Answer("A", prompt_tokens=2**64), {}, "malformed"),
        (Answer("No."), {"tools": TOOLS, "tool_choice": "required"}, "did not make the call"),
        (Answer(calls=[(0, "{}")]), {"tools": TOOLS, "tool_choice": "none"}, "tool_choice is none"),
        (Answer("A", finish="tool_calls"), {"tools": TOOLS}, "a call that it did not send"),
        (Answer("A", prompt_tokens=2048), {"messages": LONG}, "only a part of the prompt"),
        (Answer("A", finish="abort"), {}, "gave up"),
        (Answer(events=UNCOUNTED), {}, "no count of tokens"),
    ],
)
def test_a_200_that_skips_part_of_the_request_is_a_failure(server, provider, answer, fields, cause):
    provider.answer(answer)
    response = chat(server, "openai", **fields)
    assert response.status_code == 502
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "vectors", [[[1.0]], [[1.0], [0.0]], [[1.0], [1e300]], [[1.0], [1.0, 2.0]], [[1.0], [None]]]
)
def test_a_wrong_vector_fails_its_request(server, provider, vectors):
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    provider.answer(*[Answer(events=[{"data": data, "usage": {"prompt_tokens": 2}}])] * 3)
    assert server.post("/v1/embeddings", {"model": "vectors", "input": ["a", "b"]}).status_code == 502


def test_a_prompt_that_cannot_fit_is_not_sent(server, provider):
    response = chat(server, "openai", [{"role": "user", "content": "a " * 8001}])
    assert (response.json()["error"]["code"], provider.requests) == ("context_length_exceeded", [])


def test_arguments_outside_a_call_are_a_failure(server, provider):
    delta = {"type": "input_json_delta", "partial_json": "{}"}
    provider.answer(Answer(events=[{"type": "content_block_delta", "delta": delta}]))
    assert chat(server, "anthropic").status_code == 502


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": CITY_FORMAT, "stop": "}"},
        {
            "tools": [
                {"type": "function", "function": {"name": "f", "parameters": {"not": {"$ref": "a.json"}}}}
            ]
        },
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": " "}]},
    ],
)
def test_what_a_provider_would_misread_is_not_sent(server, provider, fields):
    assert (chat(server, "anthropic", **fields).status_code, provider.requests) == (400, [])
