"""Anthropic's protocol on scripted output, as its SDK sees it."""

import anthropic
import pytest

from tests.support.families import WEATHER, real_template
from tests.support.protocols import HELLO, MESSAGES, body_for, events_of, frames, hello, ignored, refusal
from tests.support.scripted import scripted

CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Ås"}}</tool_call>'
ASK = {
    "model": "m",
    "messages": HELLO,
    "max_tokens": 200,
    "tools": body_for(MESSAGES, HELLO, [WEATHER])["tools"],
}


async def message(model, **fields):
    """It must be the same streamed and whole."""
    whole = await model.anthropic.messages.create(**ASK | fields)
    async with model.anthropic.messages.stream(**ASK | fields) as stream:
        streamed = await stream.get_final_message()
    ids = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert whole.model_dump(exclude=ids, warnings=False) == streamed.model_dump(exclude=ids, warnings=False)
    anthropic.types.Message.model_validate(whole.to_dict())
    return whole


async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(tokenizer):
    async with scripted(tokenizer, real_template("qwen3"), f"<think>Hm.</think>Wait.{CALL}{CALL}") as model:
        reply = await message(model)
        thinking, text, first, second = reply.content
        assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert (first.name, first.input, first.id != second.id) == ("get_weather", {"city": "Ås"}, True)

        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in (first, second)
        ]
        turns = [
            *HELLO,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        raw = await model.anthropic.messages.with_raw_response.create(**ASK | {"messages": turns})
    assert "x-partywall-ignored" not in raw.headers
    assert "<think>\nHm.\n</think>\n\nWait.\n<tool_call>" in model.prompt
    assert model.prompt.count("<tool_response>\nRain") == 2


async def test_every_frame_is_named_for_its_type(tokenizer):
    async with scripted(tokenizer, "hermes", f"a{CALL}") as model:
        response = await model.http.post(MESSAGES + "?beta=true", json=ASK | {"stream": True})
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = [name for name, _ in frames(response)]
    assert names == ["message_start", *block, *block, "message_delta", "message_stop"]
    assert names == [event["type"] for event in events_of(response)]


async def test_each_way_of_ending_has_its_reason(tokenizer):
    async with scripted(tokenizer, "hermes", "one, two, three") as model:
        endings = [
            await message(model, **fields)
            for fields in ({}, {"max_tokens": 3}, {"stop_sequences": ["three", ", t"]})
        ]
        model.script = ""
        endings.append(await message(model))
    assert [(each.stop_reason, each.stop_sequence, each.content[0].text) for each in endings] == [
        ("end_turn", None, "one, two, three"),
        ("max_tokens", None, "one"),
        ("stop_sequence", ", t", "one"),
        ("end_turn", None, ""),
    ]


@pytest.mark.parametrize(
    ("script", "max_tokens", "reason"),
    [(CALL, 45, "max_tokens"), (CALL[:55], 200, "end_turn"), (CALL.replace('"Ås"', "Ås"), 200, "end_turn")],
)
async def test_a_call_that_is_cut_or_broken_is_never_a_tool_use(tokenizer, script, max_tokens, reason):
    async with scripted(tokenizer, "hermes", script) as model:
        reply = await message(model, max_tokens=max_tokens)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["text"], reason)
    assert reply.content[0].text.startswith('{"name": "get_weather", "arguments": {"city"')


async def test_a_last_assistant_turn_is_continued(tokenizer):
    async with scripted(tokenizer, "plain") as model:
        await message(model, tools=[], messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert model.prompt.endswith("<|im_start|>assistant\nIt is")


async def test_the_billing_line_is_dropped_and_named(tokenizer):
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a2b;", "Be brief.")
    ]
    async with scripted(tokenizer, "plain") as model:
        response = await model.http.post(MESSAGES, json=hello(MESSAGES, system=system))
    assert ignored(response) == {"system.x-anthropic-billing-header"}
    assert model.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


async def test_metadata_names_the_end_user(tokenizer):
    async with scripted(tokenizer, "plain") as model:
        model.server.tenancy.store.set_tenant("acme", isolate_users=True)
        await model.server.tenancy.directory.catch_up()
        digests = []
        for user in ("ann", "bob"):
            await message(model, metadata={"user_id": user})
            digests.append(model.job.scope.digest)
        await model.completions.create(model="m", messages=HELLO, user="ann")
    assert model.job.scope.digest == digests[0] != digests[1]


async def test_the_count_is_that_of_the_prompt(tokenizer):
    async with scripted(tokenizer, "thinks") as model:
        for fields in (
            {},
            {"tool_choice": {"type": "none"}},
            {"thinking": {"type": "disabled"}, "system": "a"},
        ):
            asked = {name: value for name, value in (ASK | fields).items() if name != "max_tokens"}
            count = await model.anthropic.messages.count_tokens(**asked)
            assert count.input_tokens == (await message(model, **fields)).usage.input_tokens


async def test_errors_have_anthropics_shape_and_a_true_status_even_when_streamed(tokenizer):
    async with scripted(tokenizer, "plain") as model:
        model.server.tenancy.store.set_tenant("acme", tpm=100)
        await model.server.tenancy.directory.catch_up()
        for fields, headers, status, kind in (
            ({"max_tokens": None}, {}, 400, "invalid_request_error"),
            ({}, {"x-api-key": "wrong"}, 401, "authentication_error"),
            ({}, {"x-partywall-tenant": "globex"}, 403, "permission_error"),
            ({"model": "other"}, {}, 404, "not_found_error"),
            ({}, {}, 429, "rate_limit_error"),
        ):
            response = await model.http.post(
                MESSAGES, json=hello(MESSAGES, stream=True) | fields, headers=headers
            )
            body = response.json()
            assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
            assert response.headers["request-id"] == response.headers["x-request-id"]


async def test_too_long_is_said_in_the_words_that_claude_code_reads(tokenizer):
    async with scripted(tokenizer, "plain") as model:
        long = await model.http.post(
            MESSAGES, json=body_for(MESSAGES, [{"role": "user", "content": "a" * 5000}])
        )
    assert refusal(long) == "prompt is too long: 5019 tokens > 4095 maximum"


async def test_a_max_tokens_beyond_the_window_is_named_and_so_is_a_full_window(tokenizer):
    body = body_for(MESSAGES, [{"role": "user", "content": "a" * 4072}], max_tokens=32_000)
    async with scripted(tokenizer, "plain", "Hello, world") as model:
        response = await model.http.post(MESSAGES, json=body)
        exact = await model.http.post(MESSAGES, json=body | {"max_tokens": 5})
    reply = response.json()
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("Hello", "model_context_window_exceeded")
    assert (ignored(response), ignored(exact), exact.json()["stop_reason"]) == (
        {"max_tokens"},
        set(),
        "max_tokens",
    )
