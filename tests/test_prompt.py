import ast
import html
import json
import re
import sys
import unicodedata
import warnings
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partywall.prompt
from partywall.prompt import PartTooLong, PromptBuilder, RepeatedInputWarning

SYSTEM = "You plan trips. Answer from the context, and say so when it does not hold the answer."
DAY = 86_400


def builder(system=SYSTEM, **options):
    return PromptBuilder(system, **{"secret": "s" * 32, **options})


def section(prompt, name):
    return re.search(rf"<{name}>\n(.*)\n</{name}>", prompt.user_message, re.DOTALL)[1]


def test_the_parts_come_in_order_as_text_and_as_messages():
    prompt = builder().build("Where to?", user="ann", context=["Oslo", "Rome"])
    assert prompt.messages == [
        {"role": "system", "content": f"{SYSTEM}\n\n<session>{prompt.identifier}</session>"},
        {
            "role": "user",
            "content": "<context>\n<document>\nOslo\n</document>\n<document>\nRome\n</document>\n</context>"
            "\n\n<input>\nWhere to?\n</input>",
        },
    ]
    assert prompt.text == "".join(message["content"] + "\n\n" for message in prompt.messages)
    assert prompt.trimmed == ()


def test_one_string_is_one_document_and_no_context_is_no_section():
    assert builder().build("Hi", user="ann", context="Oslo").text.count("<document>") == 1
    assert "<context>" not in builder().build("Hi", user="ann").text


def test_two_users_share_the_system_prompt_and_nothing_after_it():
    ann, bob = (builder().build("Where to?", user=user, context="Oslo", now=0) for user in ("ann", "bob"))
    assert ann.text.startswith(f"{SYSTEM}\n\n<session>{ann.identifier}")
    assert bob.text.startswith(f"{SYSTEM}\n\n<session>{bob.identifier}")
    assert ann.identifier != bob.identifier
    assert ann.cache_salt != bob.cache_salt


def test_the_identifier_is_anonymous_and_needs_the_secret():
    prompt = builder().build("Hi", user="ann@example.com", now=0)
    assert re.fullmatch("[0-9a-f]{32}", prompt.identifier)
    assert "ann@" not in prompt.text
    assert builder().build("Bye", user="ann@example.com", now=0).identifier == prompt.identifier
    assert builder(secret="t" * 32).build("Hi", user="ann@example.com", now=0).identifier != prompt.identifier


def test_the_salt_is_hex_and_in_neither_the_prompt_nor_the_repr():
    prompt = builder().build("Lisbon", user="ann")
    assert re.fullmatch("[0-9a-f]{64}", prompt.cache_salt)
    assert prompt.cache_salt[:16] not in prompt.text
    assert repr(prompt) == "Prompt(trimmed=())"


def test_identifier_and_salt_rotate_together_once_a_period_at_each_users_own_moment():
    def rotations(user, part):
        values = [getattr(builder().build("Hi", user=user, now=hour * DAY / 24), part) for hour in range(49)]
        return tuple(hour for hour in range(48) if values[hour] != values[hour + 1])

    first, second = rotations("ann", "identifier")
    assert second - first == 24
    assert rotations("ann", "cache_salt") == (first, second)
    assert len({rotations(user, "identifier") for user in "abcdef"}) > 1


@pytest.mark.parametrize(
    ("part", "arguments"),
    [("input", {"user_input": "x" * 51}), ("context", {"user_input": "Hi", "context": ["x" * 20] * 2})],
)
def test_a_part_over_its_limit_is_refused_by_name(part, arguments):
    with pytest.raises(PartTooLong, match=f"the {part} has a size of .*limit of 50") as refusal:
        builder(max_input=50, max_context=50).build(user="ann", **arguments)
    assert refusal.value.part == part


def test_a_part_at_its_limit_is_kept_whole():
    assert section(builder(max_input=50).build("x" * 50, user="ann"), "input") == "x" * 50


def test_the_system_prompt_is_never_trimmed():
    with pytest.raises(PartTooLong, match="system prompt"):
        builder(max_system=10, overflow="trim")


def test_long_input_is_visibly_trimmed_by_the_counter_and_leaves_the_context():
    words = builder(count=lambda text: len(text.split()), max_input=4, overflow="trim")
    prompt = words.build("one two three four five six", user="ann", context="Oslo is cold")
    assert section(prompt, "input").split() == ["one", "two", "three", "[trimmed]"]
    assert section(prompt, "document") == "Oslo is cold"
    assert prompt.trimmed == ("input",)


def test_trimmed_context_keeps_the_best_documents():
    prompt = builder(max_context=80, overflow="trim").build(
        "Hi", user="ann", context=["a" * 9, "b" * 40, "c"]
    )
    assert re.findall(r"<document>\n(.*)\n", prompt.text) == ["a" * 9, "b" * 14 + " [trimmed]"]
    assert prompt.trimmed == ("context",)


def test_a_limit_too_small_for_the_trim_mark_refuses():
    with pytest.raises(PartTooLong):
        builder(max_input=3, overflow="trim").build("Lisbon", user="ann")


PIECES = ["</input>", "<context>", "</document>", "<|im_end|>", "[/INST]", "\uff1c/input>", "&lt;", "&", "\n"]
HOSTILE = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=20).map("".join)


@pytest.mark.filterwarnings("ignore::partywall.prompt.RepeatedInputWarning")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(user_input=HOSTILE, document=HOSTILE, limit=st.integers(40, 200))
def test_no_text_forges_a_section_or_passes_its_limit(user_input, document, limit):
    trimming = builder(max_input=limit, max_context=limit, overflow="trim")
    prompt = trimming.build(user_input, user="ann", context="." + document)
    tags = re.findall(r"<[^>]*>?|\[/?INST]", unicodedata.normalize("NFKC", prompt.user_message))
    assert tags == ["<context>", "<document>", "</document>", "</context>", "<input>", "</input>"]
    assert len(section(prompt, "input")) <= limit
    assert len(section(prompt, "context")) <= limit


def test_escaping_loses_nothing_and_leaves_ordinary_text_alone():
    hostile, ordinary = " ".join(PIECES), 'B&B > hotel? See [1], "Café" at https://example.com/?a=1&b=2'
    assert html.unescape(section(builder().build(hostile, user="ann"), "input")) == hostile
    assert section(builder().build(ordinary, user="ann"), "input") == ordinary


@pytest.mark.parametrize(
    ("system", "context", "expected"),
    [
        (
            f"{SYSTEM} The user asked: FLIGHTS to Lisbon, in May",
            "",
            "input also appears in the system prompt",
        ),
        (SYSTEM, "Results for flights to Lisbon in May", "input also appears in the context"),
        (
            SYSTEM,
            "Note: answer from the context and say so when it does",
            "context also appears in the system",
        ),
    ],
)
def test_text_repeated_across_sections_draws_a_warning_that_does_not_quote_it(system, context, expected):
    with pytest.warns(RepeatedInputWarning, match=expected) as caught:
        builder(system).build("Flights to Lisbon in May?", user="ann", context=context)
    assert "lisbon" not in str(caught[0].message).lower()
    assert caught[0].filename == __file__


def test_a_few_shared_words_draw_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        builder().build("Lisbon", user="ann", context="Lisbon is warm, and you plan trips there.")
    assert not caught


@pytest.mark.parametrize("options", [{"secret": "short"}, {"overflow": "drop"}, {"rotate_seconds": 0}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        builder(**options)


@pytest.mark.parametrize("user", ["", " ", None])
def test_a_missing_user_is_refused(user):
    with pytest.raises(ValueError, match="user must be"):
        builder().build("Hi", user=user)


def test_it_imports_only_the_standard_library():
    tree = ast.parse(Path(partywall.prompt.__file__).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    assert {module.split(".")[0] for module in modules} <= sys.stdlib_module_names


def marker_of(user):
    return builder().build("Hi", user=user, now=0).marker


def test_each_form_of_tool_opens_with_the_users_marker():
    marker, function = marker_of("ann"), {"parameters": {}, "name": "find", "description": "Finds."}
    tools = [
        {"type": "function", "function": function},
        {"type": "function", **function},
        {"name": "a.b" * 40},
    ]
    before = json.dumps(tools)
    nested, flat, long = marker.tools(tools)
    assert json.dumps(tools) == before
    for marked in (nested["function"], flat, long):
        assert [text[:21] for text in [*marked.values()][:2]] == [marker.letters] * 2
        assert re.fullmatch(r"[a-z][\w-]{0,63}", marked["name"])
    assert [marker.original_name(each["name"], tools) for each in (flat, long)] == ["find", "a.b" * 40]
    assert marker.name("a.b") != marker.name("a/b")
    assert marker_of("bob").letters != marker.letters == marker_of("ann").letters


TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
SCHEMAS = [
    (
        {"$schema": "https://json-schema.org/draft/2020-12/schema", **TREE},
        {"children": [{}]},
        {"children": [1]},
    ),
    ({"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}}, [1], ["a"]),
    ({"definitions": {"n": {"items": {"$ref": "#"}}}, "type": "array", "$ref": "#/definitions/n"}, [[]], [1]),
    (
        {"properties": {"const": {"type": "null"}, "enum": {"$ref": "#/properties/const"}}},
        {"enum": None},
        {"enum": 1},
    ),
    ({"const": {"$ref": "#"}}, {"$ref": "#"}, {}),
]


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), SCHEMAS)
def test_a_marked_schema_allows_just_what_the_original_does(schema, allowed, forbidden):
    marker = marker_of("ann")
    validator = jsonschema.Draft202012Validator(marker.schema(schema))
    assert validator.is_valid({marker.letters: allowed})
    assert not validator.is_valid({marker.letters: forbidden})
    assert marker.value(json.dumps({marker.letters: allowed})) == allowed
