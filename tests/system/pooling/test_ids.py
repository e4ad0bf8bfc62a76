"""Ids from /tokenize give the result of their text, though they come without its mask and segments."""

import pytest

from tests.system.pooling.calls import embed, ok, refused, score


def ids_of(server, model, text, **fields):
    return ok(server, "/tokenize", model=model, prompt=text, **fields)["tokens"]


@pytest.mark.parametrize("cut", [{}, {"truncate_prompt_tokens": 8, "truncation_side": "left"}], ids=str)
def test_pads_among_the_ids_change_nothing(server, cut):
    padded = ids_of(server, "minilm", "red kite", padding="max_length")
    assert len(padded) == 256
    assert (embed(server, [padded], **cut) == embed(server, ["red kite"])).all()


def test_a_pairs_ids_keep_their_segments(server):
    query, document = "a bird of prey", "the red kite is a bird of prey"
    ids = ids_of(server, "cross", query, text_pair=document)
    (classified,) = ok(server, "/classify", model="cross", input=ids, use_activation=False)["data"]
    assert classified["probs"] == pytest.approx(score(server, query, document))


def test_a_documents_ids_cannot_pass_for_a_query(server):
    ids = ids_of(server, "colbert", "red kite")
    assert (
        refused(server, "/pooling", model="colbert", input=ids, input_type="query")["param"] == "input_type"
    )


def test_padding_leaves_a_late_interaction_score_between_0_and_1_alone(server):
    request = {"model": "colbert", "query": "red kite", "documents": ["tax form"]}
    plain, padded = (ok(server, "/v2/rerank", **request, padding=how) for how in ("do_not_pad", "max_length"))
    assert plain["results"] == padded["results"]
