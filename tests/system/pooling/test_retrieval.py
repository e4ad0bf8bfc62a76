"""Prompts from the config, and text-embeddings-inference's /embed."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from tests.support.texts import DOCUMENTS, QUERY, words
from tests.system.pooling.calls import embed, ok, refused, score

PROMPTED = "team/e5"


def test_prompts_from_the_config(server):
    query = embed(server, f"query: {QUERY}", "e5")
    passages = embed(server, [f"passage: {text}" for text in DOCUMENTS], "e5")
    assert np.array_equal(embed(server, QUERY, PROMPTED, prompt_name="query"), query)
    assert np.array_equal(embed(server, QUERY, PROMPTED, input_type="query"), query)
    assert np.array_equal(embed(server, DOCUMENTS, PROMPTED), passages)
    assert score(server, QUERY, DOCUMENTS, PROMPTED) == pytest.approx(passages @ query[0], abs=1e-6)


def test_a_named_prompt_survives_a_cut_from_the_left(server):
    cut = {"truncate_prompt_tokens": 5, "truncation_side": "left", "prompt_name": "query"}
    assert np.array_equal(embed(server, "oak elm ash", PROMPTED, **cut), embed(server, "query: ash", "e5"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt_name": "Query"}, "one of document, query"),
        ({"prompt_name": "query", "model": "minilm"}, "no named prompts"),
        ({"prompt_name": "query", "input_type": "query"}, "either input_type or prompt_name"),
        ({"prompt_name": "query", "input": [101, 102]}, "can't be added to ids"),
        ({"prompt_name": "document", "input": [101, 102]}, "can't be added to ids"),
    ],
)
def test_a_prompt_that_cannot_be_applied_is_refused(server, fields, cause):
    error = refused(server, "/v1/embeddings", **{"model": PROMPTED, "input": "oak", **fields})
    assert cause in error["message"]
    assert error["param"] == "prompt_name"


def test_the_hugging_face_client(server):
    client = InferenceClient(f"{server.url}/models/{PROMPTED}/embed", api_key=server.keys["acme"])
    assert np.array_equal(client.feature_extraction(DOCUMENTS), embed(server, DOCUMENTS, PROMPTED))

    options = {"prompt_name": "query", "dimensions": 128}
    long = client.feature_extraction(words(600), truncate=True, truncation_direction="left", **options)
    cut = {"truncate_prompt_tokens": -1, "truncation_side": "left"}
    assert np.array_equal(long, embed(server, words(600), PROMPTED, **options, **cut))
    assert np.linalg.norm(long) == pytest.approx(1)


def test_embed_cuts_nothing_unless_asked(server):
    error = refused(server, "/embed", model="minilm", inputs=["oak", words(300)])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "inputs[1]")


def test_embed_normalises_unless_told(server):
    own = embed(server, "oak", "bert-bare")
    assert np.array_equal(
        np.float32(ok(server, "/embed", model="bert-bare", inputs="oak", normalize=False)), own
    )
    assert np.allclose(ok(server, "/embed", model="bert-bare", inputs="oak"), own / np.linalg.norm(own))
    unit = server.post("/embed", {"model": "minilm", "inputs": "oak", "normalize": False})
    assert unit.headers["x-partywall-ignored"] == "normalize"


def test_the_path_and_the_body_must_name_one_model(server):
    assert refused(server, "/models/minilm/embed", model="e5", inputs="oak")["param"] == "model"
