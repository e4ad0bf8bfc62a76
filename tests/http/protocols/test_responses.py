"""The Responses protocol on scripted output, as the openai SDK sees it."""

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.families import WEATHER, real_template
from tests.support.protocols import RESPONSES, events_of, frames, ignored, refusal
from tests.support.scripted import scripted

CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Ås"}}</tool_call>'
FUNCTION = {"type": "function", **WEATHER["function"]}
ASK = {"model": "m", "input": "Hello", "tools": [FUNCTION]}
EVENT = TypeAdapter(ResponseStreamEvent)


async def respond(model, **fields):
    """It must be the same streamed and whole, and all of it must be valid by the SDK's types."""
    whole = await model.openai.responses.create(**ASK | fields)
    Response.model_validate(whole.to_dict())
    events = events_of(await model.http.post(RESPONSES, json=ASK | fields | {"stream": True}))
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole.to_dict()["output"])
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == "".join(text for item in done for text in texts_of(item))
    return whole


def without_ids(items):
    return [item | {"id": "", "call_id": ""} for item in items]


def texts_of(item):
    parts = [*item.get("content", ()), *item.get("summary", ())]
    return [item.get("arguments", ""), item.get("input", ""), *(part["text"] for part in parts)]


async def test_events_come_in_the_order_that_the_sdk_needs(tokenizer):
    async with scripted(tokenizer, "thinks", f"<think>a</think>b{CALL}") as model:
        names = [name for name, _ in frames(await model.http.post(RESPONSES, json=ASK | {"stream": True}))]
        async with model.openai.responses.stream(**ASK) as stream:
            final = await stream.get_final_response()
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]
    assert [
        name.removeprefix("response.")
        for name, after in zip(names, [*names[1:], ""], strict=True)
        if name != after
    ] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *(
            "output_item.added",
            "function_call_arguments.delta",
            "function_call_arguments.done",
            "output_item.done",
        ),
        "completed",
    ]


@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
async def test_a_second_turn_is_the_same_by_id_by_reference_and_sent_whole(tokenizer, reasoning):
    async with scripted(tokenizer, real_template("qwen3"), f"<think>Hm.</think>Wait.{CALL}") as model:
        first = await respond(model, instructions="Only for the first turn.", reasoning=reasoning)
        assert first.usage.output_tokens_details.reasoning_tokens == 5
        assert bool(first.output[0].summary) == bool(reasoning)
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
        question = {"role": "user", "content": "Hello"}
        references = [
            {"type": "item_reference", "id": first.output[0].id},
            *({"id": item.id} for item in first.output[1:]),
        ]
        prompts = []
        for fields in (
            {"previous_response_id": first.id, "input": [result]},
            {"input": [question, *references, result]},
            {"input": [question, *(item.to_dict() for item in first.output), result], "store": False},
        ):
            second = await model.openai.responses.create(**ASK | fields)
            prompts.append(model.prompt)
            count = await model.openai.responses.input_tokens.count(**ASK, extra_body=fields)
            assert count.input_tokens == second.usage.input_tokens
    assert prompts[0] == prompts[1] == prompts[2]
    assert (
        "Hello<|im_end|>\n<|im_start|>assistant\n<think>\nHm.\n</think>\n\nWait.\n<tool_call>" in prompts[0]
    )
    assert "first turn" not in prompts[0]


async def test_a_cut_reply_is_incomplete_and_so_is_a_cut_call(tokenizer):
    async with scripted(tokenizer, "hermes", CALL) as model:
        cut = await respond(model, max_output_tokens=45)
        model.script = CALL[:55]
        broken = await respond(model)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in (*cut.output, *broken.output)] == ["incomplete"] * 2


async def test_codex_s_namespaces_and_custom_tools_are_called_and_sent_back(tokenizer):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "x+"},
    }
    tools = [{"type": "namespace", "name": "sky", "description": "Above us.", "tools": [FUNCTION]}, patch]
    script = (
        CALL.replace("get_", "sky.get_") + '<tool_call>{"name": "patch", "arguments": {"input": "x\\nx"}}'
    )
    async with scripted(tokenizer, "hermes", script) as model:
        reply = await respond(model, tools=tools)
        called, custom = reply.output
        assert (called.namespace, called.name) == ("sky", "get_weather")
        assert (custom.type, custom.input) == ("custom_tool_call", "x\nx")
        output = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched"}
        items = [{"role": "user", "content": "a"}, called.to_dict(), custom.to_dict(), output]
        assert "tools.format" in ignored(
            await model.http.post(RESPONSES, json={"input": items, "tools": tools})
        )
    for text in (
        "Above us.",
        "x+",
        '{"name": "sky.get_weather", "arguments"',
        '{"input": "x\\nx"}',
        "Patched",
    ):
        assert text in model.prompt


async def test_tool_choice_narrows_the_tools_and_cannot_force_a_hosted_one(tokenizer):
    tools = [FUNCTION, FUNCTION | {"name": "other"}, {"type": "web_search"}]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "other"}]}
    async with scripted(tokenizer, "hermes") as model:
        await respond(model, tools=tools, tool_choice=allowed)
        assert ("other" in model.prompt, "get_weather" in model.prompt) == (True, False)
        for fields, words in (
            ({"tools": tools, "tool_choice": {"type": "web_search"}}, "no web_search tool to force"),
            ({"tools": tools[2:], "tool_choice": "required"}, "not in tools"),
            ({"tools": [{"type": "funtion", "name": "f"}]}, "tools[0]: Input should have one of the types"),
        ):
            assert words in refusal(await model.http.post(RESPONSES, json=ASK | fields))


async def test_automatic_truncation_is_disclosed(tokenizer):
    async with scripted(tokenizer, "plain") as model:
        body = {"input": "a" * 5000, "truncation": "auto", "max_output_tokens": 96}
        response = await model.http.post(RESPONSES, json=body)
    assert (response.json()["usage"]["input_tokens"], response.headers["x-partywall-truncated"]) == (
        4000,
        "1019",
    )


async def test_what_cannot_be_repeated_in_the_response_is_refused_before_any_work(tokenizer):
    deep = {}
    for _ in range(300):
        deep = {"items": deep}
    async with scripted(tokenizer, "plain") as model:
        response = await model.http.post(RESPONSES, json=ASK | {"tools": [FUNCTION | {"parameters": deep}]})
    assert refusal(response) == "tools nests too deeply."


async def test_a_namespace_is_described_whichever_of_its_tools_are_allowed(tokenizer):
    members = [FUNCTION, FUNCTION | {"name": "get_wind"}]
    tools = [{"type": "namespace", "name": "sky", "description": "Above us.", "tools": members}]
    wind = {"type": "function", "name": "get_wind", "namespace": "sky"}
    async with scripted(tokenizer, "hermes") as model:
        await respond(model, tools=tools, tool_choice={"type": "allowed_tools", "tools": [wind]})
    assert "Above us." in model.prompt
    assert "get_weather" not in model.prompt


async def test_a_custom_tool_is_given_all_that_the_model_wrote_beside_its_input(tokenizer):
    arguments = '{"input": "rm x", "dry_run": true}'
    script = f'<tool_call>{{"name": "run", "arguments": {arguments}}}'
    async with scripted(tokenizer, "hermes", script) as model:
        (call,) = (await respond(model, tools=[{"type": "custom", "name": "run"}])).output
    assert call.input == arguments
