"""Reasoning settings and system messages, on models' own templates."""

import pytest

from tests.support.families import real_template
from tests.support.protocols import CHAT, HELLO, MESSAGES, RESPONSES, body_for, hello, ignored, refusal
from tests.support.scripted import scripted

CLOSED = "<think>\n\n</think>\n\n"
OFF, ON = {"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.mark.parametrize(
    ("template", "path", "fields", "in_prompt", "names"),
    [
        ("qwen3", CHAT, {"reasoning_effort": "none"}, CLOSED, set()),
        ("qwen3", RESPONSES, {"reasoning": {"effort": "none"}}, CLOSED, set()),
        ("qwen3", MESSAGES, OFF, CLOSED, set()),
        ("qwen3", CHAT, {"reasoning_effort": "high"}, None, {"reasoning_effort"}),
        ("qwen3", MESSAGES, ON, None, {"thinking.budget_tokens"}),
        ("gemma4", CHAT, {"reasoning_effort": "high"}, "<|think|>", set()),
        ("gemma4", MESSAGES, {"thinking": {"type": "adaptive"}}, "<|think|>", set()),
        ("gemma4", CHAT, {"chat_template_kwargs": {"thinking": True}}, "<|think|>", set()),
        ("gptoss", CHAT, {"reasoning_effort": "low"}, "Reasoning: low", set()),
        ("gptoss", MESSAGES, {"output_config": {"effort": "high"}}, "Reasoning: high", set()),
        ("gptoss", MESSAGES, OFF, None, {"thinking"}),
        ("qwen3_8", MESSAGES, {"output_config": {"effort": "high"}}, None, {"output_config.effort"}),
        ("qwen3_8", CHAT, {"reasoning_effort": "none"}, CLOSED, set()),
        ("qwen3_thinking_2507", CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, CLOSED, set()),
        ("smollm2", CHAT, {"reasoning": {"effort": "none"}}, None, {"reasoning.effort"}),
        ("smollm2", MESSAGES, ON, None, {"thinking", "thinking.budget_tokens"}),
    ],
)
async def test_a_setting_changes_the_prompt_or_is_named(tokenizer, template, path, fields, in_prompt, names):
    async with scripted(tokenizer, real_template(template)) as model:
        await model.http.post(path, json=hello(path))
        plain = model.prompt
        assert ignored(await model.http.post(path, json=hello(path) | fields)) == names
    if in_prompt:
        assert (in_prompt in model.prompt, in_prompt in plain) == (True, False)
    else:
        assert model.prompt == plain


async def test_an_answer_that_has_begun_cannot_be_thought_about(tokenizer):
    body = body_for(MESSAGES, [*HELLO, {"role": "assistant", "content": "It is"}]) | ON
    async with scripted(tokenizer, real_template("qwen3")) as model:
        assert "thinking" in ignored(await model.http.post(MESSAGES, json=body))


async def test_with_structured_output_only_a_demand_for_reasoning_is_refused(tokenizer):
    body = body_for(MESSAGES, HELLO, schema={"type": "object"})
    async with scripted(tokenizer, real_template("qwen3"), "{}") as model:
        assert refusal(await model.http.post(MESSAGES, json=body | ON)).startswith("thinking can't be on")
        assert ignored(await model.http.post(MESSAGES, json=body | {"thinking": {"type": "adaptive"}})) == {
            "thinking"
        }
    assert model.prompt.endswith(CLOSED)


@pytest.mark.parametrize(
    ("template", "is_folded"),
    [
        ("qwen3", False),
        *((name, True) for name in ("qwen3_5_think", "gemma3", "gptoss", "mistral")),
        ("deepseek_r1_distill", True),  # which shows only the last
        ("mistral_medium_3_5", True),  # which refuses one after an assistant's turn
    ],
)
async def test_no_system_message_is_lost_wherever_it_stands(tokenizer, template, is_folded):
    roles = ["system", "developer", "user", "system", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": f"Words {n}."} for n, role in enumerate(roles)]
    async with scripted(tokenizer, real_template(template)) as model:
        response = await model.http.post(CHAT, json={"messages": messages})
    assert ignored(response) == ({"messages.role"} if is_folded else set())
    assert [model.prompt.count(message["content"]) for message in messages] == [1] * len(messages)


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gemma3", "mistral", "deepseekv3"])
@pytest.mark.parametrize("text", ["It is", "It is ", "It is <|im_end|>"])
async def test_a_last_message_is_continued_as_transformers_does_it(tokenizer, template, text):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = [*HELLO, {"role": "assistant", "content": text}]
    async with scripted(tokenizer, real_template(template)) as model:
        await model.http.post(CHAT, json={"messages": messages, "continue_final_message": True})
    (expected,), _ = render_jinja_template(
        [messages],
        chat_template=real_template(template),
        continue_final_message=True,
        **tokenizer.named_tokens,
    )
    assert model.prompt == expected
    assert tokenizer.token_id("<|im_end|>") not in model.job.prompts[0].tokens.ids[-3:]
