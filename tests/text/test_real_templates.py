"""Every chat template that the trl package ships: its prompts, and its replies read back."""

import json
import re
from dataclasses import dataclass

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.core.errors import InvalidRequest
from partywall.core.tokens import Tokens
from partywall.text.output import OutputText
from partywall.text.replies.reader import ReplyReader
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer
from tests.support.families import REAL_NAMES, byte_tokenizer, real_template, tokens_of, tool
from tests.support.replies import Turn, turn_of
from tests.support.stand_in import common_length

MEMBERS = {
    "text": {"type": "string", "description": "a"},
    "count": {"type": "integer", "description": "b"},
    "flag": {"type": "boolean", "description": "c"},
    "names": {"type": "array", "items": {"type": "string"}, "description": "d"},
    "more": {"type": "object", "description": "e"},
}
TOOLS = [tool("find", **MEMBERS), tool("get_time")]
THINKING, NOT_THINKING = ({"enable_thinking": on, "thinking": on} for on in (True, False))
WITHOUT_SYSTEM = ("gemma", "mistral", "mistral_v3")

# What ends a turn, beside the tokens that the reply format names.
TURN_ENDS = [
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</s>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
    *("<|endoftext|>", "<\uff5cend▁of▁sentence\uff5c>"),
]
WITHOUT_TOOLS = (
    *("cohere", "gemma3", "idefics", "llama3_1_v2", "llava", "mistral_v", "olmo3_think", "phi", "qwen2_5_vl"),
    *("qwen2_base", "smol", "deepseekv3", "deepseek_r1", "lfm2_v3"),
)


@dataclass
class Family:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate
    reference: transformers.PreTrainedTokenizerFast

    @property
    def tokens(self):
        return sorted(self.tokenizer.controls.aliases)

    @property
    def typeable(self):
        """DeepSeek's newest templates refuse a message that spells their image token."""
        return [token for token in self.tokens if "deepseek_image" not in token]

    def controls_in(self, ids):
        return [token for token in ids if token in self.tokenizer.control_ids]


@pytest.fixture(scope="module", params=REAL_NAMES)
def family(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp(request.param), real_template(request.param)
    tokenizer = byte_tokenizer(folder, tokens_of(source))
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), chat_template=source, **tokenizer.named_tokens
    )
    return Family(request.param, tokenizer, ChatTemplate(source, tokenizer), reference)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, call_id="abcdefghi"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_the_package_still_ships_its_templates():
    assert len(REAL_NAMES) > 100


def test_its_format_is_found_and_its_tokens_are_all_traced(family):
    assert family.template.found_format
    assert family.template.lost_token() is None


def test_a_chat_gets_the_tokens_that_transformers_gives(family):
    chat = [said("user", " Hi <b>\n"), said("assistant", "Hello [1]"), said("user", "猫?")]
    for messages in (chat, [said("system", "Be brief."), *chat]):
        theirs = messages
        if family.name.startswith(("idefics", "llava", "smolvlm")) and family.name != "smolvlm_v2":
            theirs = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        assert_alike(family, messages, theirs)


def test_tools_and_calls_get_the_tokens_that_transformers_gives(family):
    """Where a template would drop the tools or the calls, they are spelled out, as the next test shows."""
    if family.name.startswith(WITHOUT_TOOLS) or family.name in (
        "gemma",
        "llama3",
        "mistral",
        "qwen2",
        "lfm2",
    ):
        assert not (family.template.tool_support.shows_tools and family.template.tool_support.shows_calls)
        return
    arguments = {"text": 'a "b"\n', "count": 7, "flag": True, "names": ["x[0]<y>"], "more": {"k": None}}

    def chat(arguments, **reasoning):
        turn = said("assistant", "", tool_calls=[call("find", arguments)], **reasoning)
        return [said("system", "S"), said("user", "U"), turn, said("tool", "R", tool_call_id="abcdefghi")]

    theirs = chat(arguments, reasoning_content="Hm.", thinking="Hm.")
    for options in ({}, THINKING):
        assert_alike(family, chat(json.dumps(arguments), reasoning_content="Hm."), theirs, TOOLS, options)


def assert_alike(family, ours, theirs, tools=None, options=None):
    try:
        expected = family.reference.apply_chat_template(
            theirs, tools=tools, add_generation_prompt=True, **options or {}
        )["input_ids"]
    except Exception:
        with pytest.raises(InvalidRequest):
            family.template.encode(ours, tools=tools, options=options)
        return
    ids = family.template.encode(ours, tools=tools, options=options).ids
    assert family.tokenizer.decode(ids) == family.tokenizer.decode(expected)
    assert list(ids) == expected


def unread(tokens):
    """Templates cut reasoning out of an assistant's content by the others."""
    return [token for token in tokens if "think" not in token.lower() and "channel" not in token]


def everywhere(text, in_content):
    """A request with `text` in each field."""
    arguments = {"text": text, text: [text, {text: text}], "names": [f"x[0]{text}y"]}
    members = {text: {"type": "string", "description": text, "enum": [text], "default": text, text: [text]}}
    described = tool("find", **MEMBERS, **members)
    described["function"] |= {"name": f"f{text}", "description": text}
    calls = [call(f"f{text}", json.dumps(arguments), f"{index}{text}") for index in range(2)]
    messages = [
        said("user", f"user1 {text}", name=text),
        said("assistant", f"{in_content} a", reasoning_content=text),
        said("user", f"user2 {text}"),
        said("assistant", f"{in_content} b", reasoning_content=text, tool_calls=calls),
        *(said("tool", f"result{index} {text}", tool_call_id=f"{index}{text}") for index in range(2)),
    ]
    return messages, [described]


def test_no_text_in_any_field_becomes_a_control_token(family):
    def encode(text, in_content):
        messages, tools = everywhere(text, in_content)
        free = [name for name in ("model_identity", "date_string") if name in family.template.options]
        opening = [] if family.name in WITHOUT_SYSTEM else [said("system", text)]
        return family.template.encode(opening + messages, tools=tools, options=dict.fromkeys(free, text)).ids

    tokens = family.typeable
    ids = encode("x".join(["", *tokens, "<|im_", "|im_end|", ""]), "x".join(["", *unread(tokens), ""]))
    assert family.controls_in(ids) == family.controls_in(encode("x", "x"))
    prompt = family.tokenizer.decode(ids)
    assert all(part in prompt for part in ("user1", "user2", "result0", "result1", "x[0]"))


def test_text_beside_calls_and_broken_arguments_are_shown_and_the_reply_is_left_open(family):
    def prompt(*texts):
        messages = [said("user", "Hi")]
        for text in texts:
            messages += [said("assistant", text, tool_calls=[call("find", '{"text": "cut')])]
            messages += [said("tool", "Result", tool_call_id="abcdefghi")]
        return family.tokenizer.decode(family.template.encode(messages, tools=TOOLS).ids)

    with_texts = prompt("Text1", "Text2")
    assert re.findall(r"Text\d|cut\b", with_texts)[-4:] == ["Text1", "cut", "Text2", "cut"]
    assert with_texts.rpartition("Result")[2] == prompt("", "").rpartition("Result")[2]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_developer_message_is_shown_or_refused_but_never_dropped(family, place):
    messages = [said("user", "a"), said("assistant", "b"), said("user", "c")]
    messages.insert(place, said("developer", "Use metres."))
    try:
        assert "Use metres." in family.tokenizer.decode(family.template.encode(messages).ids)
    except InvalidRequest:
        assert family.name in WITHOUT_SYSTEM
        assert place == 0


# These put a string between quotes, which are no tokens of their own, and escape nothing in it.
UNESCAPED = {"lfm2_2_5": "'\\", "lfm2_2_5_v2": "'\\", "lfm2_2_5_vl_v2": '"\\'}


def pieces_of(family):
    pieces = [*"ab猫 \n\t\\\"',:=(){}[]<>&", "007", "true", "null", "None"]
    return [piece for piece in pieces if piece not in UNESCAPED.get(family.name, "")]


def tokens_for(family):
    rewrites = family.name.startswith("muse_spark")  # its template turns "<|" in a message into "< |"
    return [token for token in family.typeable if not (rewrites and "<|" in token)]


def turns(family):
    pieces, tokens = pieces_of(family), tokens_for(family)
    texts = st.lists(st.sampled_from(pieces + tokens), max_size=12).map("".join)
    prose = st.lists(st.sampled_from(pieces + unread(tokens)), max_size=4).map("".join)
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | texts,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner),
        max_leaves=3,
    )
    arguments = st.fixed_dictionaries(
        {"text": texts},
        optional={
            "count": st.integers(),
            "flag": st.booleans(),
            "names": st.lists(texts, max_size=2),
            "more": st.dictionaries(st.sampled_from("kl"), values),
        },
    )
    most = 2 if family.template.tool_support.shows_parallel_calls else 1
    calls = st.lists(st.tuples(st.just("find"), arguments) | st.just(("get_time", {})), max_size=most)
    return st.builds(
        Turn, st.just("") | prose.map("Hm{}z".format), st.just("") | prose.map("So{}z".format), calls
    )


@settings(max_examples=12)
@given(data=st.data())
def test_a_turn_is_read_back_from_its_tokens_in_any_pieces(family, data):
    sizes = st.lists(st.integers(1, 9), min_size=1, max_size=5)
    assert_read_back(family, data.draw(turns(family)), data.draw(sizes))


def test_a_turn_with_every_awkward_piece_is_read_back(family):
    text = " " + "".join(pieces_of(family) + tokens_for(family)) + "\n"
    arguments = {
        "text": text,
        "count": -7,
        "flag": False,
        "names": [text, "007"],
        "more": {"k": [None, text]},
    }
    assert_read_back(family, Turn("Hm.", "So.", [("find", arguments)]), [1, 3])
    assert_read_back(family, Turn(calls=[("find", {"text": "007"})]), [2])


def assert_read_back(family, turn, sizes):
    template, form = family.template, family.template.reply_format
    support = template.tool_support
    if turn.calls and not (support.shows_calls_beside_text and support.shows_calls_beside_text_and_reasoning):
        turn = turn._replace(content="")
    if not (turn.content or turn.calls):
        turn = turn._replace(content="Soz")
    calls = [
        call(name, json.dumps(arguments), f"abcdefgh{n}") for n, (name, arguments) in enumerate(turn.calls)
    ]
    optional = {"reasoning_content": turn.reasoning, "tool_calls": calls}
    chat = [said("user", "Hi"), said("assistant", turn.content, **{k: v for k, v in optional.items() if v})]
    options = THINKING if turn.reasoning else NOT_THINKING
    prompt = template.encode(chat[:1], tools=TOOLS, options=options).ids
    history = template.encode(chat, tools=TOOLS, options=options, add_generation_prompt=False).ids
    shared = prompt[: common_length(prompt, history)]

    ends = {family.tokenizer.token_id(token) for token in (*TURN_ENDS, *form.end_tokens)}
    ends |= {family.tokenizer.token_id("<|end|>")} if family.name.startswith("phi") else set()
    reply = history[len(shared) :]
    begun = template.begun(Tokens.from_ids(shared))
    if reply[0] == family.tokenizer.token_id("</think>") and not begun:
        reply = reply[1:]  # DeepSeek V3.1's history closes reasoning that only its prompt opens
    reply = reply[: next((place for place, token in enumerate(reply) if token in ends), None)]
    reader = ReplyReader(
        form,
        {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS},
        family.tokens,
        begun=begun,
    )
    output, pieces, rest = OutputText(family.tokenizer.vocabulary), [], reply
    while rest:
        for size in sizes:
            text, rest = "".join(map(output.push, rest[:size])), rest[size:]
            pieces += reader.feed(text, output.take_controls())

    written = family.tokenizer.decode(reply)  # some templates have no place for reasoning, or for content
    expected = Turn(turn.reasoning * ("Hm" in written), turn.content * ("So" in written), turn.calls)
    read = turn_of(pieces + reader.finish("end_token"))
    assert read._replace(content=read.content.strip()) == expected  # some put a space before every turn
    assert turn.calls or expected.content
