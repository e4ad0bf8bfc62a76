"""Results over HTTP, against sentence-transformers and Transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.encoders import folder_of
from tests.support.texts import DOCUMENTS, QUERY, words
from tests.system.pooling.calls import embed, ok, refused, score

TEXTS = [*DOCUMENTS, "lamp", "Ärger im Café, 猫 🙂", words(250)]


@cache
def reference(kind, folder):
    return kind(str(folder), device="cpu")


@pytest.mark.parametrize("name", ["minilm", "e5"])
def test_vectors_of_real_models(server, within, name):
    within(
        embed(server, TEXTS, name),
        reference(SentenceTransformer, folder_of(name)).encode(TEXTS, batch_size=1),
        1e-4,
    )


@pytest.mark.parametrize(("name", "tolerance"), [("int16", 5e-4), ("int8", 1e-2), ("int4", 0.1)])
def test_quantised_vectors_stay_close_and_ignore_their_batch(server, within, name, tolerance):
    ours, exact = embed(server, TEXTS, name), embed(server, TEXTS)
    within(ours, exact, tolerance)
    assert not np.array_equal(ours, exact)
    assert np.array_equal(ours, [embed(server, text, name)[0] for text in TEXTS])


@pytest.mark.parametrize("name", ["xlmr-bare", "xlmr-dense"])
def test_vectors_of_a_tiny_xlm_roberta(server, tiny, within, name):
    texts = [*DOCUMENTS, words(100)]
    ours = embed(server, texts, name, truncate_prompt_tokens=-1)
    within(ours, reference(SentenceTransformer, tiny[name]).encode(texts), 1e-4)


def test_queries_and_documents_get_their_own_prompts(server, tiny, within):
    model = reference(SentenceTransformer, tiny["xlmr-dense"])
    query, documents = model.encode_query([QUERY]), model.encode_document(DOCUMENTS)
    within(embed(server, QUERY, "xlmr-dense", input_type="query"), query, 1e-4)
    within(score(server, QUERY, DOCUMENTS, "xlmr-dense"), model.similarity(query, documents)[0], 1e-4)


def test_a_bi_encoder_that_does_not_normalise_still_scores_by_cosine(server, tiny, within):
    model = reference(SentenceTransformer, tiny["xlmr-bare"])
    expected = model.similarity_pairwise(model.encode(DOCUMENTS[::-1]), model.encode(DOCUMENTS))
    within(score(server, DOCUMENTS[::-1], DOCUMENTS, "xlmr-bare"), expected, 1e-4)


def test_matryoshka_vectors_are_cut_and_normalised_again(server, tiny, within):
    model = reference(SentenceTransformer, tiny["xlmr-dense"])
    cut = model.encode(DOCUMENTS)[:, :8]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    within(embed(server, DOCUMENTS, "xlmr-dense", dimensions=8), expected, 1e-4)
    error = refused(server, "/v1/embeddings", model="xlmr-dense", input="oak", dimensions=9)
    assert "one of [8, 16]" in error["message"]


def test_vectors_of_each_token(server, tiny, within):
    data = ok(server, "/pooling", model="xlmr-dense", input=DOCUMENTS, task="token_embed")["data"]
    expected = reference(SentenceTransformer, tiny["xlmr-dense"]).encode(
        DOCUMENTS, output_value="token_embeddings"
    )
    for item, states in zip(data, expected, strict=True):
        within(item["data"], states, 1e-4)


def test_minilm_has_its_own_limit_of_256(server, within):
    text = words(298)
    error = refused(server, "/v1/embeddings", model="minilm", input=text)
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 256 tokens" in error["message"]
    assert "300 tokens" in error["message"]
    expected = reference(SentenceTransformer, folder_of("minilm")).encode([text])
    within(embed(server, text, truncate_prompt_tokens=-1), expected, 1e-4)


def test_cross_encoder_logits(server, within):
    documents = [*DOCUMENTS, words(480)]
    expected = reference(CrossEncoder, folder_of("cross")).predict(
        [(QUERY, text) for text in documents], batch_size=1
    )
    scores = score(server, QUERY, documents)
    within(scores, expected, 1e-3)
    assert score(server, QUERY, DOCUMENTS, use_activation=False) == scores[:3]
    assert score(server, QUERY, DOCUMENTS, padding="max_length") == scores[:3]


def test_a_cross_encoder_uses_its_checkpoints_activation(server, tiny, within):
    model, pairs = reference(CrossEncoder, tiny["xlmr-cross"]), [(QUERY, text) for text in DOCUMENTS]
    within(score(server, QUERY, DOCUMENTS, "xlmr-cross"), model.predict(pairs), 1e-4)
    logits = model.predict(pairs, activation_fn=torch.nn.Identity())
    within(score(server, QUERY, DOCUMENTS, "xlmr-cross", use_activation=False), logits, 1e-3)


def test_left_truncation_keeps_a_pairs_segments(server, within):
    query, document = words(10, 1), words(40, 2)
    tokenizer = AutoTokenizer.from_pretrained(folder_of("cross"), truncation_side="left")
    inputs = tokenizer(query, document, truncation=True, max_length=16, return_tensors="pt")
    expected = reference(CrossEncoder, folder_of("cross")).model(**inputs).logits.detach()[0]
    within(score(server, query, document, truncate_prompt_tokens=16, truncation_side="left"), expected, 1e-3)


def test_classes_of_a_tiny_roberta(server, tiny, within):
    folder = tiny["roberta-classes"]
    inputs = AutoTokenizer.from_pretrained(folder)(DOCUMENTS, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.detach()
    data = ok(server, "/classify", model="roberta-classes", input=DOCUMENTS)["data"]
    within([item["probs"] for item in data], logits.softmax(1), 1e-4)
    assert [(item["index"], item["label"], item["num_classes"]) for item in data] == [
        (index, "xyz"[best], 3) for index, best in enumerate(logits.argmax(1))
    ]
    data = ok(server, "/classify", model="roberta-classes", input=DOCUMENTS, use_activation=False)["data"]
    within([item["probs"] for item in data], logits, 1e-3)


def test_roberta_gives_a_pad_id_in_the_input_no_position(server, tiny, within):
    model = AutoModelForSequenceClassification.from_pretrained(tiny["roberta-classes"])
    ids = [0, 20, model.config.pad_token_id, 21, 22, 2]
    data = ok(server, "/classify", model="roberta-classes", input=[ids], use_activation=False)["data"]
    within([data[0]["probs"]], model(torch.tensor([ids])).logits.detach(), 1e-4)


def test_colbert_scores(server, within):
    model = reference(MultiVectorEncoder, folder_of("colbert"))
    expected = model.similarity(model.encode_query([QUERY]), model.encode_document(DOCUMENTS))[0]
    within(score(server, QUERY, DOCUMENTS, "colbert"), expected, 1e-2)


@pytest.mark.parametrize("name", ["colbert-stanford", "colbert-modules", "colbert-pylate"])
def test_each_layout_of_colbert(server, tiny, within, name):
    model, documents = reference(MultiVectorEncoder, tiny[name]), [*DOCUMENTS, words(100)]
    queries = [QUERY, "oak?", "the elm, the ash", "pear"]
    query_vectors, document_vectors = model.encode_query(queries), model.encode_document(documents)
    expected = model.similarity(query_vectors, document_vectors)
    within(score(server, QUERY, documents, name, truncate_prompt_tokens=-1), expected[0], 1e-3)
    within(score(server, queries, documents, name, truncate_prompt_tokens=-1), expected.diag(), 1e-3)

    def token_vectors(text, **body):
        return ok(server, "/pooling", model=name, input=text, **body)["data"][0]["data"]

    within(token_vectors(QUERY, input_type="query", padding="max_length"), query_vectors[0], 1e-4)
    within(token_vectors(DOCUMENTS[0]), document_vectors[0], 1e-4)


def test_a_long_colbert_query_is_kept_whole(server, tiny, within):
    model, query = MultiVectorEncoder(str(tiny["colbert-stanford"])), words(40)
    model[0].query_expansion = {**model[0].query_expansion, "strategy": "min"}
    vectors = model.encode_query([query])
    assert len(vectors[0]) == 43
    expected = model.similarity(vectors, model.encode_document(DOCUMENTS))[0]
    within(score(server, query, DOCUMENTS, "colbert-stanford"), expected, 1e-3)


def test_an_empty_document_is_scored_as_sentence_transformers_does_it(server):
    documents = [DOCUMENTS[0], "", DOCUMENTS[1]]
    cross = reference(CrossEncoder, folder_of("cross")).predict([(QUERY, text) for text in documents])
    vectors = reference(SentenceTransformer, folder_of("minilm")).encode([QUERY, *documents])
    for model, expected in (("cross", cross), ("minilm", vectors[1:] @ vectors[0])):
        ranked = ok(server, "/rerank", model=model, query=QUERY, documents=documents)["results"]
        assert {each["index"]: each["relevance_score"] for each in ranked} == pytest.approx(
            dict(enumerate(expected)), abs=1e-4
        )
    assert len(score(server, QUERY, documents, "colbert")) == 3
