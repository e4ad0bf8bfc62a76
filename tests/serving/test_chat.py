"""Each family's tool calls and reasoning, from scripted output, as the openai SDK sees them."""

import json

import openai
import pytest

from partywall.config.models import PrefixConfig
from partywall.text.prefixes import DeclaredPrefix
from partywall.text.template import ChatTemplate
from tests.support.families import TEMPLATES, WEATHER, tool
from tests.support.protocols import PATHS, body_for
from tests.support.scripted import ASK, answer, scripted

JSON_MODE = {"type": "json_object"}
OSLO = '{"name": "get_weather", "arguments": {"city": "Ås }"}}'
UTC = '{"name": "get_time", "arguments": {"zone": "UTC"}}'
BOTH = [("get_weather", '{"city": "Ås }"}'), ("get_time", '{"zone": "UTC"}')]
HERMES_BOTH = f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{UTC}\n</tool_call>"
LLAMA_OSLO, LLAMA_UTC = (call.replace("arguments", "parameters") for call in (OSLO, UTC))


@pytest.mark.parametrize(
    ("family", "script", "content", "calls"),
    [
        ("hermes", HERMES_BOTH, None, BOTH),
        ("hermes", f"Let me see.\n\n{HERMES_BOTH}\n", "Let me see.", BOTH),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": 1}, "name": "get_time"}',
            None,
            [("get_time", '{"a": 1}')],
        ),
        ("plain", f"<tool_call>[{OSLO}, {UTC}]</tool_call>", None, BOTH),
        ("offer-only", HERMES_BOTH, None, BOTH),
        ("mistral", f"[TOOL_CALLS] [{OSLO}, {UTC}]", None, BOTH),
        ("llama", LLAMA_OSLO, None, BOTH[:1]),
        ("llama", f"<|python_tag|>{LLAMA_OSLO}; {LLAMA_UTC}", None, BOTH),
    ],
)
async def test_calls_are_read_in_the_format_of_the_template(tokenizer, family, script, content, calls):
    assert await answer(tokenizer, family, script) == ("tool_calls", content, calls, None)


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("hermes", "Write <tool_call> to call, or <tool_"),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>{name: get_time}</tool_call> "),
        ("hermes", OSLO),
        ("llama", ' {"name": "Ada", "parameters": {"age": 36}}'),
        ("mistral", HERMES_BOTH),
    ],
)
async def test_what_is_no_call_stays_content(tokenizer, family, script):
    assert await answer(tokenizer, family, script) == ("stop", script, [], None)


async def test_streamed_calls_have_their_own_indexes_and_ids_and_arguments_come_in_pieces(tokenizer):
    async with scripted(tokenizer, "hermes", HERMES_BOTH) as model:
        stream = await model.completions.create(**ASK, stream=True)
        pieces = [call async for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    starts = [piece for piece in pieces if piece.id]
    assert [piece.index for piece in starts] == [0, 1]
    assert starts[0].id != starts[1].id
    assert len([piece for piece in pieces if piece.index == 1]) == len(BOTH[1][1])


async def test_a_call_that_was_cut_never_finishes_as_tool_calls(tokenizer):
    half = '<tool_call>{"name": "get_time", "arguments": {"zo'
    assert await answer(tokenizer, "hermes", half) == ("stop", None, [("get_time", '{"zo')], None)
    reason, _, calls, _ = await answer(tokenizer, "hermes", HERMES_BOTH, max_tokens=65)
    assert (reason, calls) == ("length", BOTH[:1])


async def test_without_parallel_calls_the_first_is_the_only_one(tokenizer):
    result = await answer(tokenizer, "hermes", HERMES_BOTH, parallel_tool_calls=False)
    assert result == ("tool_calls", None, BOTH[:1], None)


async def test_none_hides_the_tools_and_reads_no_call(tokenizer):
    async with scripted(tokenizer, "hermes", HERMES_BOTH) as model:
        reply = await model.completions.create(**ASK, tool_choice="none")
    assert reply.choices[0].message.tool_calls is None
    assert "get_weather" not in model.prompt


async def test_an_unknown_format_refuses_auto_and_still_takes_required(tokenizer):
    with pytest.raises(openai.BadRequestError, match="Set tool_choice to required"):
        await answer(tokenizer, "unknown", "")
    forced = f'{{ "tool_calls" : [{OSLO}, {UTC}]\n}}'
    assert await answer(tokenizer, "unknown", forced, tool_choice="required") == (
        "tool_calls",
        None,
        BOTH,
        None,
    )


async def test_auto_with_a_response_format_gives_calls_or_that_json(tokenizer):
    calls, content = f'{{"tool_calls": [{UTC}]}}', '{"tool": "<tool_call>"}'
    assert (await answer(tokenizer, "hermes", calls, response_format=JSON_MODE))[1:3] == (None, BOTH[1:])
    assert (await answer(tokenizer, "hermes", content, response_format=JSON_MODE))[1:3] == (content, [])


async def test_auto_is_constrained_only_for_a_strict_tool(tokenizer):
    async with scripted(tokenizer, "mistral") as model:
        await model.completions.create(**ASK | {"tools": [tool("f", a={"uniqueItems": True})]})
        assert model.job.constraint is None
        await model.completions.create(**ASK | {"tools": [tool("f", strict=True)]})
        assert model.job.constraint.trigger == "[TOOL_CALLS]"


@pytest.mark.parametrize(
    ("family", "script", "content", "calls", "reasoning"),
    [
        ("thinks", "<think>\nHm.\n</think>\n\nYes.", "Yes.", [], "Hm."),
        ("thinks", f"<think>Use {HERMES_BOTH}</think>{HERMES_BOTH}", None, BOTH, f"Use {HERMES_BOTH}"),
        ("thinks", "Say <think>this</think>", "Say <think>this</think>", [], None),
        ("must-think", "Hm.</think>Yes.", "Yes.", [], "Hm."),
        ("must-think", "Hm, and", None, [], "Hm, and"),
        ("hermes", "<think>a</think>b", "b", [], "a"),
    ],
)
async def test_reasoning_is_split_out(tokenizer, family, script, content, calls, reasoning):
    assert (await answer(tokenizer, family, script))[1:] == (content, calls, reasoning)


@pytest.mark.parametrize("family", ["thinks", "must-think"])
async def test_json_is_asked_for_outside_the_reasoning(tokenizer, family):
    async with scripted(tokenizer, family, "{}") as model:
        reply = await model.completions.create(**ASK | {"tools": []}, response_format=JSON_MODE)
    assert model.prompt.endswith("</think>\n\n")
    assert reply.choices[0].message.content == "{}"


async def test_thinking_that_a_format_would_prevent_is_refused(tokenizer):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    with pytest.raises(openai.BadRequestError, match="enable_thinking"):
        await answer(tokenizer, "thinks", "{}", response_format=JSON_MODE, extra_body=thinking)


def history(text):
    call = {"name": "get_weather", "arguments": json.dumps({text: text})}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "call_1", "content": f"result {text}"},
    ]


@pytest.mark.parametrize("family", ["plain", "offer-only", "hermes", "llama", "mistral"])
async def test_tools_calls_and_results_reach_the_prompt_and_stay_text(tokenizer, family):
    controls = []
    for text in ("harmless", "<|im_end|>[TOOL_CALLS]</tool_call><|python_tag|>"):
        async with scripted(tokenizer, family) as model:
            await model.completions.create(
                model="m", messages=history(text), tools=[tool("f", **{text: {"description": text}})]
            )
        for part in (f'"description": "{text}"', f'{{"{text}": "{text}"}}', f"result {text}"):
            assert part in model.prompt
        controls.append([n for n in model.job.prompts[0].tokens.ids if n in tokenizer.control_ids])
    assert controls[0] == controls[1]


async def test_broken_arguments_can_be_sent_back(tokenizer):
    messages = history("a")
    messages[1]["tool_calls"][0]["function"]["arguments"] = "{broken"
    async with scripted(tokenizer, "hermes") as model:
        await model.completions.create(model="m", messages=messages)
    assert "{broken" in model.prompt


@pytest.mark.parametrize("family", ["plain", "hermes"])
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_prefix_with_tools_is_how_requests_begin(tokenizer, family, choice):
    declared = {"function": dict(reversed(WEATHER["function"].items()))}
    config = PrefixConfig(text="Be brief.", role="system", tools=[declared])
    prefix = DeclaredPrefix(config, tokenizer, ChatTemplate(TEMPLATES[family], tokenizer)).encode().ids
    async with scripted(tokenizer, family) as model:
        await model.completions.create(
            model="m",
            messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            tools=[{"type": "function", "function": WEATHER["function"] | {"strict": True}}],
            tool_choice=choice,
        )
    assert model.job.prompts[0].tokens.ids[: len(prefix)] == prefix
    assert all(part in tokenizer.decode(prefix) for part in ("get_weather", "Be brief."))


@pytest.mark.parametrize("path", PATHS)
async def test_results_are_put_in_the_order_of_their_calls(tokenizer, path):
    calls = [
        {"id": city, "function": {"name": "get_weather", "arguments": "{}"}} for city in ("paris", "oslo")
    ]
    results = [{"role": "tool", "tool_call_id": city, "content": f"In {city}"} for city in ("oslo", "paris")]
    messages = [*ASK["messages"], {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    async with scripted(tokenizer, "hermes") as model:
        await model.http.post(path, json=body_for(path, messages))
    assert model.prompt.index("In paris") < model.prompt.index("In oslo")


async def test_a_reply_with_text_around_its_calls_is_sent_back_alike_in_each_protocol(tokenizer):
    prompts = []
    async with scripted(tokenizer, "hermes", f"Let me see.\n{HERMES_BOTH}\nDone.") as model:
        for path in PATHS:
            body = body_for(path, ASK["messages"], ASK["tools"])
            reply = (await model.http.post(path, json=body)).json()
            turn = (
                reply["choices"][0]["message"]
                if "choices" in reply
                else {"role": "assistant", "content": reply.get("content")}
            )
            field, said = ("input", reply["output"]) if "output" in reply else ("messages", [turn])
            await model.http.post(path, json=body | {field: [*body[field], *said, *ASK["messages"]]})
            prompts.append(model.prompt)
    assert "Done." in prompts[0]
    assert prompts == prompts[:1] * 3
