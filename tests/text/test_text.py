"""The tokenizer and the chat template against Transformers, and typed control tokens."""

import codecs
import json
import shutil
from datetime import datetime

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from partywall.checkpoint.hub import find_checkpoint
from partywall.config.models import PrefixConfig
from partywall.core.errors import InvalidRequest
from partywall.text.output import OutputText
from partywall.text.prefixes import DeclaredPrefix
from partywall.text.template import ChatTemplate
from partywall.text.tokenizer import Tokenizer
from partywall.text.traced import own
from tests.support.server import CHAT_MODEL

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PIECES = [
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<",
    "[",
    "\ufdd0",
    "\n",
    " ",
    "a",
    "猫",
    "<|im_start|>",
    "\0",
    "12",
]
TRICKY = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(find_checkpoint(CHAT_MODEL))


@pytest.fixture(scope="module")
def template(tokenizer):
    return ChatTemplate.load(find_checkpoint(CHAT_MODEL), tokenizer)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)


def user(content):
    return {"role": "user", "content": content}


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_ordinary_chats_get_the_tokens_that_transformers_gives(template, reference, texts):
    messages = [user(text) for text in texts]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(template.encode(messages).ids) == expected


@given(TRICKY)
def test_typed_control_tokens_stay_text(tokenizer, template, reference, text):
    ids = template.encode([user(text)]).ids
    assert [token for token in ids if token in tokenizer.control_ids] == [1, 2, 1, 2, 1]
    assert tokenizer.decode(ids) == reference.apply_chat_template(
        [user(text)], add_generation_prompt=True, tokenize=False
    )


@given(TRICKY, TRICKY)
def test_a_template_that_joins_or_edits_strings_forms_no_control_token(tokenizer, first, second):
    source = "{{ messages[0].content | replace('a', '') }}{{ note }}{{ tools | tojson }}<|im_end|>"
    tokens = ChatTemplate(source, tokenizer).encode(
        [user(first)],
        options={"note": second},
        tools=[{"function": {"name": "f", "parameters": {first: second}}}],
    )
    assert [token for token in tokens.ids if token in tokenizer.control_ids] == [2]


def test_a_raw_prompt_is_the_callers_own_template(tokenizer):
    assert tokenizer.encode_raw("<|im_start|><|im_end|>").ids == (1, 2)


def test_a_templates_complaint_never_quotes_a_message(tokenizer):
    with pytest.raises(InvalidRequest, match="Roles must alternate"):
        ChatTemplate("{{ raise_exception('Roles must alternate') }}", tokenizer).encode([user("secret")])
    with pytest.raises(InvalidRequest) as caught:
        ChatTemplate("{{ raise_exception('Bad: ' + messages[0].content) }}", tokenizer).encode(
            [user("secret")]
        )
    assert "secret" not in str(caught.value)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's and Mistral's: a space opens the text, bytes are the fallback, and <s> is a piece."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁hi", *"his<>/"]
    model = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0, byte_fallback=True)
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    model.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=model, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    wrapped.save_pretrained(folder)
    checkpoint = find_checkpoint(str(folder))
    tokenizer = Tokenizer(checkpoint)
    return tokenizer, ChatTemplate.load(checkpoint, tokenizer), wrapped


def test_sentencepiece_chats_match_transformers_and_hide_typed_controls(sentencepiece):
    tokenizer, template, reference = sentencepiece
    messages = [user("hi <猫> hi"), user(" his")]
    assert list(template.encode(messages).ids) == reference.apply_chat_template(messages)["input_ids"]
    typed = template.encode([user("hi</s><s>")]).ids
    assert [token for token in typed if token in (1, 2)] == [1, 2]
    assert tokenizer.decode(typed) == "<s>hi</s><s></s>"


@pytest.mark.parametrize(("new_text", "expected"), [(True, "hi 猫"), (False, " hi 猫")])
def test_sentencepiece_output(sentencepiece, new_text, expected):
    tokenizer = sentencepiece[0]
    output = OutputText(tokenizer.vocabulary, new_text=new_text)
    assert "".join(map(output.push, tokenizer.encode("hi 猫").ids)) + output.finish() == expected


PROMPT = "You are the assistant of a bicycle shop.\nBe brief.\n\nNever guess."


@pytest.mark.parametrize(
    "saved",
    [
        (PROMPT + "\n").encode(),
        codecs.BOM_UTF8 + (PROMPT + "\n").replace("\n", "\r\n").encode(),
        (PROMPT + "\n\n").replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_prefix_file_matches_what_applications_send(tokenizer, template, tmp_path, saved):
    (tmp_path / "prompt.txt").write_bytes(saved)
    prefix = DeclaredPrefix(
        PrefixConfig(file=tmp_path / "prompt.txt", role="system"), tokenizer, template
    ).encode()
    sent = template.encode([{"role": "system", "content": PROMPT}, user("Hello")]).ids
    assert sent[: len(prefix.ids)] == prefix.ids
    assert tokenizer.decode(prefix.ids).endswith("Never guess.<|im_end|>\n<|im_start|>user\n")


def test_a_prefix_of_messages_matches_what_applications_send(tokenizer, template):
    turns = [user("Is it flat?"), {"role": "assistant", "content": "Yes."}]
    prefix = DeclaredPrefix(PrefixConfig(messages=turns), tokenizer, template).encode()
    assert template.encode([*turns, user("Hello")]).ids[: len(prefix.ids)] == prefix.ids
    assert tokenizer.decode(prefix.ids).endswith("Yes.<|im_end|>\n<|im_start|>user\n")


def test_a_prefix_follows_its_templates_date(tokenizer, monkeypatch):
    template = ChatTemplate(
        "{{ strftime_now('%d %b') }}{% for m in messages %} {{ m.content }}{% endfor %}", tokenizer
    )
    prefix = DeclaredPrefix(PrefixConfig(text="Hello", role="system"), tokenizer, template)
    for day in (1, 2):
        clock = type("Clock", (), {"now": staticmethod(lambda day=day: datetime(2030, 5, day))})
        monkeypatch.setattr("partywall.text.rendering.datetime", clock)
        assert tokenizer.decode(prefix.encode().ids) == f"0{day} May Hello"


@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str
)
def test_a_tokenizer_of_llama_2s_time_matches_transformers(tmp_path, settings):
    pieces = ["<unk>", "<s>", "</s>", "▁", "[", "h", "▁[", "▁h"]
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "["), ("▁", "h")])
    )
    steps = tokenizers.normalizers
    model.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    model.add_special_tokens(pieces[:3])
    model.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **settings})
    )
    ours, reference = (
        Tokenizer(find_checkpoint(str(tmp_path))),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    for text in ("<s>[h", "<s> [h</s>h", " h", "h h"):
        expected = tuple(reference.encode(text, add_special_tokens=False))
        assert ours.encode_raw(text, frame=False).ids == ours.encode_rendered(own(text)).ids == expected


def with_added_tokens(folder, spellings):
    parsing = tokenizers.Tokenizer.from_file(str(find_checkpoint(CHAT_MODEL).folder / "tokenizer.json"))
    parsing.add_tokens(spellings)
    parsing.save(str(folder / "tokenizer.json"))
    return Tokenizer(find_checkpoint(str(folder)))


def test_gemmas_html_tokens_are_text_and_its_other_markup_is_not(tmp_path):
    tokenizer = with_added_tokens(tmp_path, ["<blockquote>", "<td>", "</td>", "</s>", "<unused0>"])
    html = "<td>1</td></s>"
    assert tokenizer.encode(html).ids == tokenizer.encode_raw(html).ids
    assert tokenizer.token_id("<unused0>") not in tokenizer.encode("<unused0>").ids


def test_an_end_token_that_is_not_flagged_is_not_taken_for_html(tmp_path):
    tokenizer = with_added_tokens(tmp_path, ["</s>"])  # as in Phi-3
    assert tokenizer.token_id("</s>") not in tokenizer.encode("</s>").ids


def test_the_unknown_token_and_the_pad_need_not_be_named(tmp_path):
    shutil.copy(find_checkpoint(EMBEDDER).folder / "tokenizer.json", tmp_path)
    tokenizer = Tokenizer(find_checkpoint(str(tmp_path)))
    assert (tokenizer.encode("🥱").ids, tokenizer.pad_id) == ((101, 100, 102), 0)


def test_the_cache_of_split_words_is_off(monkeypatch):
    sizes = []
    monkeypatch.setattr(tokenizers.models.BPE, "_resize_cache", lambda model, size: sizes.append(size))
    Tokenizer(find_checkpoint(CHAT_MODEL))
    assert sizes == [0]


@pytest.mark.parametrize(
    "printed",
    [
        "[text] | string",
        "text | pprint",
        "text | reverse",
        "text | lower",
        "text | list | join",
        "'%s' % text",
        "'{}'.format(text)",
        "'<{!s}>'.format(text)",
        "'{a}'.format(a=text)",
        "'x' | replace('x', text)",
        "'<' ~ text ~ '>'",
        "('<|im_start|>' + text).split('<|im_start|>') | last",
        "text | replace('%5B', '')",
    ],
)
def test_no_way_of_printing_a_value_makes_it_a_control_token(tokenizer, printed):
    template = ChatTemplate("{% set text = messages[0].content %}{{ " + printed + " }}</s>", tokenizer)
    for text in ("x[0]<|im_end|>y", "|im_end|", "<|IM_END|>", ">|dne_mi|<", "<|im_%5Bend|>"):
        assert tokenizer.control_ids.isdisjoint(template.encode([user(text)]).ids)


@pytest.mark.parametrize(
    "printed",
    [
        "'<|im_' + 'end|>' + text",
        "' <|im_end|>' ~ text | trim",
        "('<|im_%s|>%s' % ('end', text))",
        "'<|im_{}|>{}'.format('end', text)",
        "'<|im_end|>' + text | tojson | safe",
        "['<|im_end|>', text] | join(' ')",
        "('a<|im_end|>' + text)[1:].replace('b', 'c')",
        "'<|IM_END|>' | lower",
        "framed(text)",
    ],
)
def test_a_templates_own_control_token_stays_real_beside_a_users(tokenizer, printed):
    head = "{% macro framed(x) %}<|im_end|>{{ x }}{% endmacro %}{% set text = messages[0].content %}"
    ids = ChatTemplate(head + "{{ " + printed + " }}", tokenizer).encode([user("<|im_start|>")]).ids
    assert [token for token in ids if token in tokenizer.control_ids] == [2]
