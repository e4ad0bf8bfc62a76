"""Trained checkpoints, served by their names alone. The larger ones run on request, with `-m soak`."""

import pytest
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from tests.support.server import Server
from tests.support.texts import DOCUMENTS, words
from tests.system.pooling.calls import embed, ok

TEXTS = [*DOCUMENTS, "Ärger im Café, 猫 🙂 🥱", words(250)]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # it has only a vocab.txt
SMALL_MODERNBERT = "ibm-granite/granite-embedding-small-english-r2"
LARGER = [
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "FacebookAI/xlm-roberta-base",
    "ibm-granite/granite-embedding-30m-english",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [{"source": SENTIMENT}, {"source": SMALL_MODERNBERT}]
    with Server(tmp_path_factory.mktemp("trained"), {"models": models}) as server:
        yield server


def expected_vectors(source):
    return SentenceTransformer(source, device="cpu").float().encode(TEXTS, batch_size=1)


def test_a_distilbert_classifier(server, within):
    data = ok(server, "/classify", model=SENTIMENT, input=TEXTS)["data"]
    expected = pipeline("text-classification", SENTIMENT, device="cpu")(TEXTS)
    assert [item["label"] for item in data] == [best["label"] for best in expected]
    within([max(item["probs"]) for item in data], [best["score"] for best in expected], 1e-4)


def test_a_small_modernbert(server, within):
    within(embed(server, TEXTS, SMALL_MODERNBERT), expected_vectors(SMALL_MODERNBERT), 1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("source", LARGER)
def test_larger_embedders(tmp_path, within, source):
    with Server(tmp_path, {"models": [{"source": source}]}) as server:
        within(embed(server, TEXTS, source), expected_vectors(source), 1e-4)
