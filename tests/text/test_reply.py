"""The parsers of a model's output, on any text, divided anywhere."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.text.calls import FORCED, HERMES, LLAMA, MISTRAL
from partywall.text.output import OutputText
from partywall.text.reply import ReplyReader
from partywall.text.vocabulary import MARKERS

FRAGMENTS = [
    *sorted(MARKERS),
    *'{}[],;:"\\< \né',
    '{"tool_calls":',
    '{"name": "f", "arguments": {',
    '{"name": "f", "parameters": {}}',
    '{"arguments": {}, "name": "f"}',
    '{"name": "other", "arguments": {}}',
    '{"name": ["f"]}',
]
FORMS = [HERMES, LLAMA, MISTRAL, FORCED]
noise = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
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


def read(parts, form, thinking="never", parallel=True):
    reader, merged = ReplyReader(thinking, form, {"f"}, parallel=parallel), []
    for kind, text in [piece for part in parts for piece in reader.feed(part)] + reader.finish():
        if merged and kind == merged[-1][0] != "call":
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged, reader.called


@settings(max_examples=1000)
@given(
    noise, cuts, st.sampled_from([None, *FORMS]), st.sampled_from(["never", "maybe", "begun"]), st.booleans()
)
def test_a_reply_reads_the_same_however_it_is_divided(text, sizes, form, thinking, parallel):
    whole = read([text], form, thinking, parallel)
    assert read(divide(text, sizes), form, thinking, parallel) == whole
    assert read(text, form, thinking, parallel) == whole


@settings(max_examples=500)
@given(noise, cuts, st.sampled_from(FORMS))
def test_a_reply_without_a_call_loses_nothing(text, sizes, form):
    pieces, _ = read(divide(text, sizes), form)
    names = [text for kind, text in pieces if kind == "call"]
    assert set(names) <= {"f"}
    assert names or "".join(text for _, text in pieces) == text


@settings(max_examples=200)
@given(
    st.lists(st.dictionaries(noise, values, max_size=2), min_size=1, max_size=3),
    cuts,
    st.sampled_from(FORMS),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_any_calls_are_read_back(arguments, sizes, form, indent, name_first):
    members = [[("name", "f"), (form.arguments, each)][:: 1 if name_first else -1] for each in arguments]
    calls = [json.dumps(dict(pairs), indent=indent) for pairs in members]
    text = {
        HERMES: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
        LLAMA: "; ".join(calls),
        MISTRAL: f"[TOOL_CALLS][{', '.join(calls)}]",
        FORCED: f'{{"tool_calls": [{", ".join(calls)}]}}',
    }[form]
    pieces, called = read(divide(text, sizes), form)
    assert called
    assert pieces[::2] == [("call", "f")] * len(arguments)
    assert [json.loads(text) for _, text in pieces[1::2]] == arguments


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
