"""The pipeline that every route's input goes through."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from partywall.checkpoint.hub import find_checkpoint
from partywall.core.errors import ContextLengthExceeded, InvalidRequest
from partywall.core.tokens import Tokens
from partywall.core.truncation import Fitting, fit
from partywall.text.tokenizer import Tokenizer
from tests.support.encoders import folder_of

texts = st.lists(
    st.sampled_from(["oak", "the", "Harbour", "unbelievably", "x7", "don't", ",", "café"]),
    min_size=1,
    max_size=20,
).map(" ".join)


@cache
def tokenizers_of(folder):
    return Tokenizer(find_checkpoint(folder)), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", ["bert", "xlmr-bare", "roberta-classes"])
@settings(max_examples=150)
@given(
    text=texts,
    pair=st.none() | texts,
    keep=st.integers(6, 48),
    side=st.sampled_from(["left", "right"]),
    pad=st.booleans(),
)
def test_the_pipeline_equals_the_transformers_tokenizer(tiny, family, text, pair, keep, side, pad):
    ours, theirs = tokenizers_of(folder_of("cross") if family == "bert" else str(tiny[family]))
    theirs.truncation_side = side
    options = {"truncation": True, "return_token_type_ids": True, "return_offsets_mapping": True}
    expected = theirs(text, pair, max_length=keep, padding="max_length" if pad else False, **options)

    whole = ours.encode(text, pair)
    fitted = fit(whole, Fitting(keep=-1, side=side, pad=pad, pad_id=ours.pad_id), keep)

    assert list(fitted.tokens.ids) == expected["input_ids"]
    assert list(fitted.tokens.segment_ids) == expected["token_type_ids"]
    assert list(fitted.tokens.mask) == expected["attention_mask"]
    assert list(fitted.tokens.offsets) == expected["offset_mapping"]
    assert fitted.cut == len(whole) - sum(expected["attention_mask"])
    # Padding to a limit beyond `keep` adds pads and nothing else.
    longer = fit(whole, Fitting(keep=keep, side=side, pad=True, pad_id=ours.pad_id), 64).tokens
    assert len(longer) == 64
    assert longer.select(longer.mask) == fitted.tokens.select(fitted.tokens.mask)


def test_left_truncation_with_padding_keeps_the_content():
    fitting = Fitting(keep=8, side="left", pad=True, pad_id=9999)
    fitted = fit(Tokens.from_ids([1, 2, 3]), fitting, 512)
    assert fitted.tokens.ids == (1, 2, 3) + (9999,) * 509
    assert fitted.tokens.mask == (1, 1, 1) + (0,) * 509
    assert fitted.cut == 0


def test_segment_ids_are_cut_with_their_ids():
    pair = Tokens.from_ids(range(50), [0] * 20 + [1] * 30)
    tokens = fit(pair, Fitting(keep=40, side="left", pad=True, pad_id=9999), 100).tokens
    assert tokens.segment_ids.index(1) == 10
    assert tokens.ids == (*range(10, 50), *[9999] * 60)
    assert tokens.segment_ids == (0,) * 10 + (1,) * 30 + (0,) * 60
    assert len(tokens.mask) == len(tokens.offsets) == 100


def test_a_cut_that_empties_a_segment_is_refused():
    with pytest.raises(InvalidRequest, match="leave nothing"):
        fit(Tokens.from_ids(range(50), [0] * 20 + [1] * 30), Fitting(keep=30, side="left"), 100)


def test_nothing_is_cut_unasked():
    assert fit(Tokens.from_ids(range(8)), Fitting(), 8).cut == 0
    with pytest.raises(ContextLengthExceeded):
        fit(Tokens.from_ids(range(9)), Fitting(pad=True, pad_id=0), 8)


def test_arrays_of_different_lengths_cannot_be_made():
    with pytest.raises(ValueError, match="differ in length"):
        Tokens.from_ids([1, 2, 3], [0, 0])
