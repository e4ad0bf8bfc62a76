"""The reader of a model's output, on any text, divided anywhere."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.text.formats import FORMATS
from partywall.text.formats.forced import FORCED
from partywall.text.output import OutputText
from partywall.text.replies.argument_types import typed
from partywall.text.replies.marks import mark, spell
from partywall.text.replies.reader import ReplyReader
from partywall.text.replies.tags import TAG_MARKS
from tests.support.replies import Turn, turn_of

FORMS = FORMATS | {"forced": FORCED}
FRAGMENTS = [
    *"{}[](),;:\"'\\< \né",
    '{"tool_calls":',
    '{"name": "f", "arguments": {',
    '{"name": "f", "parameters": {}}',
    '{"arguments": {}, "name": "f"}',
    '{"name": "other", "arguments": {}}',
    '{"name": ["f"]}',
]
BAR = "\uff5c"
CALLS = {  # a call to f with a = "b", for each format that isn't one JSON object
    "deepseek_v3": FORMATS["deepseek_v3"].written.replace("NAME", "f").replace("ARGUMENTS", '{"a": "b"}'),
    "deepseek_v3_1": FORMATS["deepseek_v3_1"].written.replace("NAME", "f").replace("ARGUMENTS", '{"a": "b"}'),
    "dsml": '<@calls><@invoke name="f"><@parameter name="a">b</@parameter></@invoke></@calls>'.replace(
        "@", f"{BAR}DSML{BAR}"
    ),
    "gemma4": '<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>',
    "glm": "<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>",
    "harmony": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "b"}',
    "kimi_k2": '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": "b"}<|tool_call_end|>',
    "kimi_k3": '<|open|>call tool="f"<|sep|><|open|>argument key="a" type="string"<|sep|>b'
    "<|close|>argument<|sep|><|close|>call<|sep|>",
    "lfm2": "<|tool_call_start|>[f(a='b')]<|tool_call_end|>",
    "llama4": '[f(a="b")]',
    "mistral": '[TOOL_CALLS]f[ARGS]{"a": "b"}',
    "muse": '<atem:function_calls><atem:invoke name="f"><atem:parameter name="a">b</atem:parameter>'
    "</atem:invoke></atem:function_calls>",
    "qwen_xml": "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>",
}
JSON_FORMS = ["hermes", "llama3", "mistral_json", "forced"]
TRIGGERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
noise = st.lists(st.sampled_from(FRAGMENTS + TRIGGERS), max_size=14).map("".join)
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=8)
values = st.recursive(
    st.none() | st.integers(-9, 9) | noise,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(noise, inner, max_size=2),
    max_leaves=4,
)


def divide(text, sizes):
    while text:
        for size in sizes:
            piece, text = text[:size], text[size:]
            yield piece


def read(parts, name, finish="end_token", **settings):
    reader, merged = ReplyReader(FORMS[name], {"f": {}}, **settings), []
    for kind, text in [piece for part in parts for piece in reader.feed(part)] + reader.finish(finish):
        if merged and kind == merged[-1][0] != "call":
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged, reader.called


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=60)
@given(
    data=st.data(),
    sizes=cuts,
    begun=st.sampled_from(["", "", mark("<think>")]),
    finish=st.sampled_from(["end_token", "stop_string", "length"]),
    parallel=st.booleans(),
)
def test_a_reply_reads_the_same_however_it_is_divided(name, data, sizes, begun, finish, parallel):
    call = CALLS.get(name, '{"name": "f", "arguments": {"a": "b"}}')
    parts = st.sampled_from([*map(spell, FORMS[name].marks + TAG_MARKS[:2])]) | st.sampled_from(FRAGMENTS)
    halves = st.integers(0, len(call)).flatmap(lambda at: st.sampled_from([call, call[:at], call[at:]]))
    text = "".join(data.draw(st.lists(parts | halves, max_size=8)))
    whole = read([text], name, finish, begun=begun, parallel=parallel)
    assert read(divide(text, sizes), name, finish, begun=begun, parallel=parallel) == whole
    assert read(text, name, finish, begun=begun, parallel=parallel) == whole


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_whole_only_at_its_end_and_only_to_an_offered_tool(name):
    call = CALLS[name]
    assert read(call, name) == ([("call", "f"), ("arguments", '{"a": "b"}')], True)
    assert not read(call[: call.rindex("b")], name, "length")[1]
    reader = ReplyReader(FORMS[name], {"g": {}})
    assert turn_of(reader.feed(call) + reader.finish("end_token")) == Turn(content=call)


@pytest.mark.parametrize(
    ("name", "text", "turn"),
    [
        ("qwen_xml", "So:\n```\n<function=f>\n</function>\n```\nShall I?", None),
        ("llama3", '{"name": "f", "price": 3}', None),
        ("gemma4", '<|tool_call>call:f{a:"b, c: d}<tool_call|>', None),
        ("gemma4", '<|tool_call>call:f{a:"b, c: d"}', Turn(calls=[("f", {"a": "b, c: d"})])),
        ("gemma4", "<|tool_call>call:f{b:{a:1},a:3.10}", Turn(calls=[("f", {"b": {"a": 1}, "a": "3.10"})])),
        ("hermes", "<think> a </think>\n\n    x = 1", Turn("a", "    x = 1")),
    ],
)
def test_what_only_resembles_a_format_keeps_its_meaning(name, text, turn):
    reader = ReplyReader(FORMS[name], {"f": {"properties": {"a": {"type": "string"}}}})
    assert turn_of(reader.feed(text) + reader.finish("end_token")) == (turn or Turn(content=text))


def test_no_part_of_a_forced_reply_that_is_cut_among_its_calls_is_content():
    opening, call = '{"tool_calls": [', '{"name": "f", "arguments": {}}'
    text = f"{opening}{call},\n {call}]}}"
    for end in range(len(opening) + 1, len(text)):
        assert not turn_of(read(text[:end], "forced", "length")[0], str).content


def test_a_header_that_a_stop_string_cut_is_no_content():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>"
    assert read(text, "harmony", "stop_string")[0] == [("reasoning", "Hm.")]


@settings(max_examples=500)
@given(noise, cuts, st.sampled_from(JSON_FORMS))
def test_a_reply_without_a_call_loses_nothing(text, sizes, name):
    pieces, _ = read(divide(text, sizes), name)
    names = [text for kind, text in pieces if kind == "call"]
    assert set(names) <= {"f"}
    assert names or "".join(text for _, text in pieces) == text


@settings(max_examples=200)
@given(
    st.lists(st.dictionaries(noise, values, max_size=2), min_size=1, max_size=3),
    cuts,
    st.sampled_from(JSON_FORMS),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_any_calls_are_read_back(arguments, sizes, name, indent, name_first):
    key = FORMS[name].calls.syntax.arguments
    members = [[("name", "f"), (key, each)][:: 1 if name_first else -1] for each in arguments]
    calls = [json.dumps(dict(pairs), indent=indent) for pairs in members]
    text = {
        "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
        "llama3": "; ".join(calls),
        "mistral_json": f"[TOOL_CALLS][{', '.join(calls)}]",
        "forced": f'{{"tool_calls": [{", ".join(calls)}]}}',
    }[name]
    pieces, called = read(divide(text, sizes), name)
    assert called
    assert turn_of(pieces) == Turn(calls=[("f", each) for each in arguments])


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("007", {"type": "string"}, "007"),
        ("7", {"type": "string"}, "7"),
        (" true\n", {"enum": ["a", "b"]}, " true\n"),
        ("7", {"type": "integer"}, 7),
        ("seven", {"type": "integer"}, "seven"),
        ("True", {"type": "boolean"}, True),
        ("null", {"type": ["string", "null"]}, None),
        ("7", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "7"),
        ("7", {"$ref": "#/$defs/text"}, "7"),
        ("7", {"$ref": "#/properties/a"}, 7),
        ("['a', None]", {"type": "array"}, ["a", None]),
        ("1e999", {"type": "number"}, "1e999"),
        ('{"k": 1, "k": 2}', {"type": "object"}, '{"k": 1, "k": 2}'),
    ],
)
def test_an_argument_gets_its_type_from_the_schema(text, schema, value):
    found = typed(text, "a", {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}})
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("stop", [[], ["never"], ["<|im_x", "éz"]])
def test_control_tokens_keep_their_places_in_the_text(tokenizer, stop):
    output = OutputText(tokenizer.vocabulary, stop)
    text = "".join(map(output.push, tokenizer.encode_raw("é<|im_start|>b<think>é<|im_start|>").ids))
    assert text + output.finish() == "éb<think>é"
    places = [(control.offset, control.spelling) for control in output.take_controls()]
    assert places == [(1, "<|im_start|>"), (2, "<think>"), (10, "<|im_start|>")]


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from([b"a", b"b", b"\n", "é".encode(), "🙂".encode(), b"\xf0\x9f", b"\xff"])).map(
        b"".join
    ),
    st.lists(st.text("ab\né🙂\ufffd", min_size=1, max_size=4), max_size=3),
    cuts,
)
def test_text_ends_before_the_first_stop_string_to_appear(tokenizer, data, stops, sizes):
    output, released, seen = OutputText(tokenizer.vocabulary, stops), "", b""
    for part in divide(data, sizes):
        released += output.push_bytes(part)
        seen += part
        if output.stopped:
            break
    released += output.finish()

    text = seen.decode(errors="replace")
    # Only the end of the output shows that its last bytes are no character, and by then nothing is to stop.
    settled = text.removesuffix("\ufffd") if is_unfinished(seen) else text
    starts = [settled.find(stop) for stop in stops if stop in settled]
    assert output.stopped == bool(starts)
    assert released == (text[: min(starts)] if starts else text)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "a"), ("<|im_", "a"), ("a<|im_start|>b", ""), ("start", "ab"), ("|", "ab")],
)
def test_a_stop_string_finds_a_control_token_from_its_start(tokenizer, stop, text):
    output = OutputText(tokenizer.vocabulary, [stop])
    ids = tokenizer.encode_raw("a<|im_start|>b").ids
    assert "".join(output.push(token) for token in ids if not output.stopped) + output.finish() == text


def is_unfinished(data):
    return data.endswith((b"\xc3", b"\xf0", b"\xf0\x9f", b"\xf0\x9f\x99"))
