"""Today's families on their own templates, from scripted tokens, as the openai SDK sees them."""

import json

import openai
import pytest

from partywall.text.formats import FORMATS
from tests.support.families import REAL_NAMES, TEMPLATES, byte_tokenizer, real_template, tokens_of, tool
from tests.support.scripted import answer, scripted

ORDER = tool("order", code={"type": "string"}, count={"type": "integer"})
ORDERED = [("order", '{"code": "007", "count": 2}')]
HI = [{"role": "user", "content": "Hi"}]
THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.fixture
def model(tmp_path):
    """A tokenizer and a template, given the template's name or its source."""

    def make(template, more_tokens=()):
        source = real_template(template) if template in REAL_NAMES else TEMPLATES.get(template, template)
        return byte_tokenizer(tmp_path, [*tokens_of(source), *more_tokens]), source

    return make


@pytest.mark.parametrize(
    ("template", "script", "fields"),
    [
        ("gptoss", f"{HARMONY_THOUGHT}<|channel|>final<|message|>Paris.", {}),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Paris.", THINKING),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Paris.", {}),
        ("qwen3_5_think", "Hm.\n</think>\n\nParis.", {}),
        ("phi4_mini_reasoning", "<think>\nHm.\n</think>\n\nParis.", {}),
        ("qwen3_coder", "<seed:think>Hm.</seed:think>Paris.", {}),
    ],
)
async def test_reasoning_comes_apart_from_the_answer(model, template, script, fields):
    found = await answer(*model(template, ["<seed:think>", "</seed:think>"]), script, tools=[], **fields)
    assert found == ("stop", "Paris.", [], "Hm.")


async def test_granites_response_tags_are_no_content(model):
    template = "<|start_of_role|>{% if tools %}<|tool_call|>{{ tools }}{% endif %}{{ messages[0].content }}"
    script = "<think>Hm.</think><response>Paris.</response>"
    assert await answer(*model(template), script) == ("stop", "Paris.", [], "Hm.")


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("gptoss", f"<|channel|>commentary to=functions.order <|constrain|>json<|message|>{ORDERED[0][1]}"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=order>\n<parameter=code>\n007\n</parameter>\n"
            "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma4", '<|tool_call>call:order{code:<|"|>007<|"|>,count:2}<tool_call|>'),
        (
            "deepseekv3_v5",
            FORMATS["deepseek_v3_1"].written.replace("NAME", "order").replace("ARGUMENTS", ORDERED[0][1]),
        ),
        ("mistral_medium_3_5", '[TOOL_CALLS]order[ARGS]{"code": "007", "count": 2}'),
    ],
)
async def test_a_call_in_the_models_own_format_is_a_call(model, template, script):
    found = await answer(*model(template, ["<|constrain|>"]), script, tools=[ORDER])
    assert found == ("tool_calls", None, ORDERED, None)


async def test_text_that_only_spells_a_token_opens_no_call(model):
    tokenizer, template = model("gemma4")
    spelled = '<|tool_call>call:order{code:<|"|>007<|"|>}<tool_call|>'
    async with scripted(tokenizer, template, tokenizer.encode(spelled).ids) as served:
        reply = await served.completions.create(model="m", messages=HI, tools=[ORDER])
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (spelled, None)


async def test_reasoning_that_is_sent_back_reaches_a_template_that_reads_another_key(model):
    call = {"id": "a", "type": "function", "function": {"name": "order", "arguments": "{}"}}
    turn = {"role": "assistant", "reasoning_content": "Order first.", "tool_calls": [call]}
    async with scripted(*model("gptoss")) as served:
        messages = [*HI, turn, {"role": "tool", "tool_call_id": "a", "content": "Done."}]
        await served.completions.create(model="m", messages=messages, tools=[ORDER])
    assert "<|channel|>analysis<|message|>Order first.<|end|>" in served.prompt


async def test_json_is_asked_for_in_harmonys_final_channel(model):
    async with scripted(*model("gptoss"), "{}") as served:
        reply = await served.completions.create(
            model="m", messages=HI, response_format={"type": "json_object"}
        )
    assert served.prompt.endswith("<|start|>assistant<|channel|>final<|message|>")
    assert json.loads(reply.choices[0].message.content) == {}


async def test_a_strict_tool_is_refused_where_no_grammar_can_hold_its_call(model):
    with pytest.raises(openai.BadRequestError, match="Leave out strict"):
        await answer(*model("qwen3_coder"), "", tools=[tool("f", strict=True)])


async def test_a_format_that_cannot_be_read_never_glues_its_parts(model):
    script = "<|mind|>Hm.<|mouth|>Paris."
    _, content, _, _ = await answer(*model("unknown", ["<|mind|>", "<|mouth|>"]), script, tools=[])
    assert content == "Hm.<|mouth|>Paris."


@pytest.mark.parametrize("named", ["plain", "hermes"])
async def test_a_format_that_is_named_wrongly_glues_nothing_either(model, named):
    async with scripted(*model("gptoss"), HARMONY_THOUGHT, reply_format=named) as served:
        reply = await served.completions.create(model="m", messages=HI)
    assert reply.choices[0].message.content == "analysis<|message|>Hm.<|end|><|start|>assistant"


async def test_the_tags_of_another_family_are_content(model):
    assert (await answer(*model("smollm2"), "[THINK] twice"))[1] == "[THINK] twice"


async def test_no_effort_is_named_as_ignored_where_a_template_would_only_print_it(model):
    async with scripted(*model("gptoss")) as served:
        reply = await served.completions.with_raw_response.create(
            model="m", messages=HI, reasoning_effort="none"
        )
    assert reply.headers["x-partywall-ignored"] == "reasoning_effort"
    assert "Reasoning: medium" in served.prompt
