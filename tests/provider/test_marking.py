"""The marker's one rule, on the bodies that are really sent, in each layout that a provider might use."""

import json
import re
from dataclasses import replace
from itertools import permutations

import jinja2
import orjson
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from partywall.config.provider import ProviderConfig
from partywall.core.admission import Capacity, admit
from partywall.core.conversation import Conversation, Image, JsonOutput, Message, NamedTool, Tool, ToolCall
from partywall.core.fields import FieldReport
from partywall.core.relay import MessagePrefix, RelayedChat, estimate
from partywall.core.scope import Narrowing, TenantPolicy, derive_scope
from partywall.provider.anthropic import Anthropic
from partywall.provider.backend import HostedChats
from partywall.provider.chat import ChatSender
from partywall.provider.openai import OpenAi
from tests.support.families import real_template

# All that a tenant writes has this in it, and so has all that only acme may read.
OWN, ACMES = "Zq", "AcmeOnly"

RULES = Message("system", "Be brief.")
EXAMPLE = (RULES, Message("user", "Hi"), Message("assistant", "Hello"))
SEARCH = Tool("search", "Finds.", {"type": "object", "properties": {"a": {}, "b": {}}})
PREFIXES = [
    MessagePrefix((RULES,)),
    MessagePrefix(EXAMPLE),
    MessagePrefix((RULES, Message("user", "Read this."))),
    MessagePrefix((RULES,), (SEARCH,)),
    MessagePrefix((), (SEARCH, Tool("fetch"))),
    MessagePrefix((Message("system", f"Be brief. {ACMES}"),), audience=frozenset({"acme"})),
    MessagePrefix((RULES,), (SEARCH, Tool(ACMES)), frozenset({"acme", "initech"})),
]


class Cleared:
    holds = True

    def outcome_of(self, channel):
        return "cleared"


def sent(api, conversation, tenant):
    """The body and the marker, or nothing for a request that is refused."""
    config = ProviderConfig(api=api, url="http://127.0.0.1:9", model="m", accept_shared_grammar_cache=True)
    sender = ChatSender(config, OpenAi(config) if api == "openai" else Anthropic(), account=None)
    backend = HostedChats(sender, Capacity(10**6), Cleared(), prober=None)
    backend._prefixes = PREFIXES
    scope = derive_scope(
        TenantPolicy(tenant), tenant.encode() * 32, epoch=0, model="m", narrowing=Narrowing()
    )
    job = RelayedChat(scope=scope, conversation=conversation, size=estimate(conversation), max_tokens=9)
    relay = backend.prepare(admit(job, backend.capacity), fields := FieldReport())
    if fields.has_refusals:
        return None, None
    return orjson.loads(orjson.dumps(relay._body)), relay._marked.marker.letters


# These sort before and after anything.
names = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "-", "0", "A", "_", "zz", "x" * 70]),
    st.just(OWN),
    st.integers(0, 9),
)
texts = st.builds("{}{}".format, st.sampled_from(["", " ", "\n\n", "!", "<session>"]), names)
schemas = st.recursive(
    st.fixed_dictionaries(
        {}, optional={"description": texts, "const": texts, f"!{OWN}": texts, "$comment": texts}
    ),
    lambda inner: st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(
            ["properties", "$defs", "definitions"], st.dictionaries(names, inner, max_size=2)
        ),
    ),
    max_leaves=3,
)
own_tools = st.lists(
    st.builds(Tool, names, texts | st.just(""), schemas), max_size=3, unique_by=lambda tool: tool.name
)
own_messages = st.one_of(
    st.builds(Message, st.sampled_from(["system", "developer", "user"]), texts, st.none() | names),
    st.builds(Message, st.just("user"), texts, images=st.just((Image(f"data:image/png;base64,{OWN}AA", 0),))),
    st.builds(
        Message,
        st.just("assistant"),
        texts | st.just(""),
        reasoning=texts,
        tool_calls=st.builds(lambda name: (ToolCall(OWN, name, {OWN: 1}),), names),
    ),
    st.builds(Message, st.just("tool"), texts, tool_call_id=names),
)


@st.composite
def conversations(draw):
    """Each opens with some or all of a prefix, in which the tenant may have changed something."""
    prefix = draw(st.sampled_from([MessagePrefix(()), *PREFIXES]))
    messages, tools = [*prefix.messages], [*prefix.tools]
    match draw(st.sampled_from(["nothing", "nothing", "content", "name", "tool", "keys", "cut"])):
        case "content" | "name" as change if messages:
            place = draw(st.integers(0, len(messages) - 1))
            value = messages[place].content + draw(texts) if change == "content" else draw(names)
            messages[place] = replace(messages[place], **{change: value})
        case "tool" if tools:
            tools[0] = replace(tools[0], description=tools[0].description + draw(texts))
        case "keys" if tools:
            tools[0] = replace(SEARCH, parameters={"properties": {"b": {}, "a": {}}, "type": "object"})
        case "cut":
            messages, tools = messages[:-1], tools[:1]
    own = draw(own_tools)
    tools = [*own, *tools] if draw(st.sampled_from([False, False, True])) else [*tools, *own]
    return Conversation(
        messages=[*messages, *draw(st.lists(own_messages, max_size=3)), Message("user", draw(texts))],
        tools=tools,
        tool_choice=draw(st.sampled_from(["auto", *(NamedTool(tool.name) for tool in tools)])),
        output_format=draw(st.none() | st.builds(JsonOutput, schemas)),
        template_options=draw(
            st.sampled_from([{}] * 6 + [{"enable_thinking": False}, {"thinking": OWN}, {OWN: True}])
        ),
    )


def arrangements_of_tools(tools):
    functions = [tool.get("function", tool) for tool in tools]
    yield functions
    for key in (lambda f: f["name"], lambda f: f["name"].lower(), lambda f: json.dumps(f, sort_keys=True)):
        yield sorted(functions, key=key)
    yield from ([function] for function in functions)  # a server may show only the one that is forced


def arrangements_of_messages(messages):
    headed = [{"role": each["role"], "name": each.get("name"), **each} for each in messages]
    system = [each for each in headed if each["role"] == "system"]
    turns = [each for each in headed if each["role"] != "system"]
    yield headed
    yield system + turns
    yield system[-1:] + turns


def layouts(body):
    """Template options go before everything."""
    output = body.get("response_format", {}).get("json_schema") or body.get("output_config", {}).get(
        "format", {}
    )
    system = [{"role": "system", "content": body["system"]}] if "system" in body else []
    for sort_keys in (False, True):
        options, *parts = (
            [json.dumps(each, sort_keys=sort_keys) for each in arrangements]
            for arrangements in (
                [body.get("chat_template_kwargs")],
                arrangements_of_tools(body.get("tools", [])),
                [output, output.get("schema")],
                arrangements_of_messages(system + body["messages"]),
                [body.get("tool_choice")],
            )
        )
        for order in permutations(parts):
            for variant in range(max(map(len, parts))):
                yield options[0] + "".join(part[variant % len(part)] for part in order)


def before_the_marker(text, marker):
    assert marker in text
    return text.partition(marker)[0]


@settings(max_examples=400)
@given(st.sampled_from(["openai", "anthropic"]), conversations(), st.sampled_from(["acme", "globex"]))
def test_nothing_that_a_tenant_wrote_comes_before_its_marker(api, conversation, tenant):
    body, marker = sent(api, conversation, tenant)
    assume(body)
    for layout in layouts(body):
        opening = before_the_marker(layout, marker)
        assert OWN not in opening
        assert tenant == "acme" or ACMES not in opening


@settings(max_examples=200)
@given(conversations())
def test_at_most_one_of_anthropics_four_breakpoints_comes_before_the_marker(conversation):
    body, marker = sent("anthropic", conversation, "acme")
    assume(body)
    layout = json.dumps([body.get("tools"), body.get("system"), body["messages"]])
    assert before_the_marker(layout, marker).count("cache_control") <= 1
    assert 1 <= layout.count("cache_control") <= 4


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "deepseekv3"])
@settings(max_examples=25)
@given(conversations())
def test_the_rule_holds_in_real_templates(family, conversation):
    body, marker = sent("openai", conversation, "globex")
    assume(body)
    try:
        ((prompt,), _) = render_jinja_template(
            [body["messages"]], tools=body.get("tools"), chat_template=real_template(family), bos_token=""
        )
    except (jinja2.TemplateError, TypeError):  # a conversation that this model would refuse
        assume(False)
    assert not re.search(f"{OWN}|{ACMES}", before_the_marker(prompt, marker))


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_all_of_a_declared_prefix_comes_before_the_marker(api, prefix):
    conversation = Conversation(messages=[*prefix.messages, Message("user", OWN)], tools=prefix.tools)
    body, marker = sent(api, conversation, "acme")
    opening = before_the_marker(json.dumps([body.get("tools"), body.get("system"), body["messages"]]), marker)
    assert all(f'"{tool.name}"' in opening for tool in prefix.tools)
    assert all(message.content in opening for message in prefix.messages)


def test_the_operators_copy_of_a_declared_tool_is_sent():
    reordered = replace(SEARCH, parameters={"properties": {"b": {}, "a": {}}, "type": "object"})
    body, _ = sent("openai", Conversation(messages=[RULES, Message("user", "")], tools=[reordered]), "acme")
    assert json.dumps(body["tools"][0]["function"]["parameters"]) == json.dumps(SEARCH.parameters)


def test_a_marker_never_splits_a_word():
    messages = [Message("system", "Be brief.ly"), Message("user", "")]
    assert sent("openai", Conversation(messages=messages), "acme")[0]["messages"][0]["content"].endswith(
        "Be brief.ly"
    )
