"""A tiktoken.model gives the ids that tiktoken gives."""

import json
from base64 import b64encode

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from partywall.checkpoint.hub import Checkpoint, find_checkpoint
from partywall.core.errors import SetupError
from partywall.text.tokenizer import Tokenizer
from tests.support.server import CHAT_MODEL

# With the constructs of Kimi's: a script, an intersection, a count and a look-ahead.
PATTERN = [r"\p{Han}+", r" ?[\p{L}\p{M}&&[^\p{Han}]]+(?i:'s)?", r"\p{N}{1,3}", r"\s+(?!\S)", r"\s+", r"\S"]
CODE = f"raise SystemExit\nclass TikTokenTokenizer:\n    pat_str = '|'.join({PATTERN!r})\n"
BYTES = [bytes([byte]) for byte in range(256)]


def write_tiktoken(folder, tokens=BYTES, code=CODE, **settings):
    lines = (b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text(code)
    added = {
        len(tokens) + 1: {"content": "[EOS]", "special": True},
        len(tokens) + 5: {"content": "<|tool_call_begin|>", "special": False},
    }
    usual = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return Checkpoint("model", folder)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Ours and tiktoken's, on the first tokens of a real vocabulary."""
    vocabulary = Tokenizer(find_checkpoint(CHAT_MODEL, weights=False)).vocabulary
    tokens = list(dict.fromkeys([*BYTES, *map(vocabulary.spelling, range(17, 12000))]))
    theirs = tiktoken.Encoding(
        "test",
        pat_str="|".join(PATTERN),
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"[EOS]": len(tokens) + 1, "<|tool_call_begin|>": len(tokens) + 5},
    )
    return Tokenizer(write_tiktoken(tmp_path_factory.mktemp("kimi"), tokens)), theirs


words = st.sampled_from(["[EOS]", "<|tool_call_begin|>", " neighbour's", "猫", "  ", "\n", "20261"])


@given(text=st.lists(words | st.text("aeinorst ") | st.text(st.characters(max_codepoint=0x52F))).map("".join))
@example(text="The interrelationships of 猫狗and dogs' 12345 🙂 aaaaaaa")
def test_ids_equal_tiktokens_and_typed_control_tokens_stay_text(pair, text):
    ours, theirs = pair
    assert list(ours.encode(text).ids) == theirs.encode_ordinary(text)
    ids = ours.encode_raw(text).ids
    assert list(ids) == theirs.encode(text, allowed_special="all")
    assert b"".join(map(ours.vocabulary.spelling, ids)) == text.encode()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"code": ""}, "must set one pat_str"),
        ({"code": "pat_str = make()"}, "is computed"),
        ({"code": r"pat_str = r'\d{1,3}+'"}, "possessive"),
        ({"code": "pat_str = '('"}, "can't read tiktoken.model"),
        ({"tokens": [*BYTES, b"a"]}, "don't count up"),
        ({"added_tokens_decoder": {3: {"content": "[EOS]"}}}, "don't follow"),
        ({"tokenizer_class": "Other"}, "no tokenizer.json"),
    ],
)
def test_one_that_might_be_misread_is_sent_to_a_provider(files, cause, tmp_path):
    with pytest.raises(SetupError, match=f"{cause}.*isolation: cache_salt"):
        Tokenizer(write_tiktoken(tmp_path, **files))


def test_tekken_alone_is_sent_to_a_provider(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(SetupError, match=r"has tekken\.json.*isolation: cache_salt"):
        Tokenizer(Checkpoint("model", tmp_path))
