"""What each constraint lets a model write, and the limits on compiling one."""

import asyncio
import json
import subprocess
import sys

import pytest

from partywall.core.errors import InvalidRequest
from partywall.core.fields import FieldReport
from partywall.core.jobs import Constraint
from partywall.engine.generation.guidance import Guidance
from partywall.http.protocols.chat.request import ChatTool
from partywall.serving.constraints import forced_constraint, strict_constraint
from partywall.text.formats import FORMATS
from partywall.text.trial import Trial
from tests.support.families import tool

FLAG = Constraint(json.dumps({"type": "array", "items": {"type": "boolean"}}), "response_format")
SLOW = Constraint(json.dumps({"patternProperties": {f"^a{n}x": {"const": 1} for n in range(500)}}), "tools")
GOOD, BAD = ('{"name": "f", "arguments": {"a": ' + value + "}}" for value in ("true", "1"))
LOOSE = '{"name": "g", "arguments": {"b": 1}}'


def read_tool(spec):
    return ChatTool.model_validate(spec).function.tool()


@pytest.fixture
def guidance(tokenizer):
    return Guidance(tokenizer.vocabulary, 300, frozenset({tokenizer.token_id("<|im_end|>")}))


@pytest.fixture
def allows(tokenizer, guidance):
    async def allows(constraint, text):
        (guide,) = await guidance.guides(constraint, 1)
        *ids, end = tokenizer.encode_raw(text + "<|im_end|>").ids
        for token in ids:
            if guide.forbidden()[token]:
                return False
            guide.take(token)
        return not guide.forbidden()[end]

    return allows


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("[true, false]", True),
        ("[\n    true\n]", True),
        ("[  true]", False),
        ("[\n\ntrue]", False),
        ("[\n" + " " * 25 + "true]", False),
        (" []", False),
        ("[] ", False),
        ("[true", False),
        ("[<|im_start|>]", False),
    ],
)
async def test_whitespace_is_bounded_and_only_a_whole_value_may_end(allows, text, allowed):
    assert await allows(FLAG, text) == allowed


async def test_tokens_that_write_nothing_are_never_allowed(tokenizer, guidance):
    (guide,) = await guidance.guides(Constraint("{}", "tools", trigger="<tool_call>"), 1)
    assert guide.forbidden()[[tokenizer.token_id("<|im_start|>"), 299]].all()


@pytest.mark.parametrize(
    ("form", "text", "allowed"),
    [
        ("hermes", "No call {at all}.", True),
        ("hermes", f"So: <tool_call>\n{GOOD}\n</tool_call><tool_call>{LOOSE}</tool_call>", True),
        ("hermes", f"<tool_call>{GOOD}</tool_call><tool_call>{BAD}</tool_call>", False),
        ("hermes", "<tool_call>", False),
        ("mistral_json", f"[TOOL_CALLS] [{GOOD}, {LOOSE}]", True),
        ("mistral_json", f"[TOOL_CALLS][{GOOD}, {BAD}]", False),
        ("llama3", "No call {at all}.", True),
        ("llama3", GOOD.replace("arguments", "parameters"), True),
        ("llama3", "<|python_tag|>" + GOOD.replace("arguments", "parameters"), True),
        ("llama3", " " + BAD.replace("arguments", "parameters"), False),
    ],
)
async def test_a_strict_tool_is_held_to_its_schema_within_free_text(allows, form, text, allowed):
    tools = [tool("f", strict=True, a={"type": "boolean"}), tool("g", b={"type": "string"})]
    constraint = strict_constraint(list(map(read_tool, tools)), FORMATS[form].calls.syntax, FieldReport())
    assert await allows(constraint, text) == allowed


async def test_each_tool_keeps_its_own_definitions(allows):
    tools = []
    for name, value in (("f", {"$ref": "#/data"}), ("g", 2)):
        spec = tool(name, a={"$ref": "#/$defs/A"})
        spec["function"]["parameters"]["$defs"] = {"A": {"const": value}}
        tools.append(read_tool(spec))

    async def may_call(*calls, parallel=True):
        reply = {"tool_calls": [{"name": name, "arguments": {"a": value}} for name, value in calls]}
        return await allows(forced_constraint(tools, parallel, None, FieldReport()), json.dumps(reply))

    assert await may_call(("f", {"$ref": "#/data"}), ("g", 2))
    assert not await may_call(("f", 2))
    assert not await may_call(("g", 2), ("g", 2), parallel=False)
    assert not await may_call()


async def test_a_matcher_that_fails_raises_and_allows_nothing(tokenizer, guidance):
    first, second = await guidance.guides(FLAG, 2)
    with pytest.raises(InvalidRequest):
        first.take(tokenizer.token_id("x"))
    with pytest.raises(InvalidRequest):
        first.forbidden()
    assert not second.forbidden()[tokenizer.token_id("[")]


async def test_slow_schemas_are_stopped_and_hold_another_tenant_up_for_one_trial():
    trial, order = Trial(), []

    async def check(constraint, tenant):
        try:
            await trial.check(constraint, tenant)
        finally:
            order.append(tenant)

    *slow, quick = await asyncio.gather(
        check(SLOW, "a"), check(SLOW, "a"), check(FLAG, "b"), return_exceptions=True
    )
    assert order == ["a", "b", "a"]
    assert quick is None
    assert all("too complex" in str(error) for error in slow)


def test_llguidance_is_not_imported_at_the_start():
    modules = "partywall.server, partywall.engine.generation.choice"
    code = f"import sys, {modules}; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
