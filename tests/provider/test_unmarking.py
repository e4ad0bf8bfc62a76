import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from partywall.core.conversation import Conversation, JsonOutput, Message
from partywall.core.replies import CallArguments, CallStart, Text
from partywall.prompt import Marker
from partywall.provider.marking import mark, tag
from partywall.provider.unmarking import Unmarker

MARKER = Marker("abcdefghijklmnopqrsta")  # it ends as it begins
values = st.recursive(
    st.none() | st.integers() | st.text('ab} "{:', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(" a}", max_size=2), inner, max_size=2)
    ),
)
cuts = st.sets(st.integers(1, 120), max_size=60)


def read(text, cuts, kind=Text, **asked):
    unmarker = Unmarker(mark(Conversation(messages=[Message("user")], **asked), MARKER, []))
    edges = [0, *sorted(cut for cut in cuts if cut < len(text)), len(text)]
    parts = [*unmarker.feed(kind(text[start:end]) for start, end in pairwise(edges)), *unmarker.finish()]
    assert all(type(part) is kind for part in parts)
    return "".join(part.text for part in parts)


@given(values, st.sampled_from([None, 2]), st.booleans(), cuts)
def test_a_json_reply_is_the_value_that_was_asked_for(value, indent, is_wrapped, cuts):
    reply = json.dumps({MARKER.letters: value} if is_wrapped else value, indent=indent)
    assert json.loads(read(f" {reply}\n", cuts, output_format=JsonOutput({}))) == value


@given(
    st.lists(st.sampled_from(["abc", "<session>", " _", MARKER.letters[:-1]]), max_size=5),
    st.sampled_from([MARKER.letters, f"{MARKER.letters}_", tag(MARKER)]),
    st.sampled_from([Text, CallArguments]),
    cuts,
)
def test_the_marker_is_taken_out_however_a_reply_is_divided(pieces, added, kind, cuts):
    pieces = [f" {piece} " for piece in pieces]
    assert read(added.join(pieces), cuts, kind) == "".join(pieces)


def test_text_that_was_held_comes_before_the_call_that_follows_it():
    unmarker = Unmarker(mark(Conversation(messages=[Message("user")]), MARKER, []))
    parts = unmarker.feed([Text("abc"), CallStart("", f"{MARKER.letters}_made_up")])
    assert list(parts) == [Text("abc"), CallStart("", "made_up")]
