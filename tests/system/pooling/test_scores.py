from concurrent.futures import ThreadPoolExecutor

import cohere
import pytest

from tests.support.texts import DOCUMENTS, QUERY, words
from tests.system.pooling.calls import ok, refused, score

SCORERS = ["cross", "minilm", "colbert"]


def rerank(server, path="/rerank", **body):
    return ok(server, path, **{"model": "cross", "query": QUERY, "documents": DOCUMENTS, **body})["results"]


@pytest.mark.parametrize("model", SCORERS)
def test_concurrent_calls_with_one_request_id_equal_solo(server, model):
    def call(job):
        tenant, route, query = job
        sender = {"tenant": tenant, "headers": {"X-Request-Id": "same"}, "request_id": "same"}
        if route == "score":
            return score(server, query, DOCUMENTS[1:], model, **sender)
        return rerank(server, model=model, query=query, documents=DOCUMENTS[1:], **sender)

    jobs = [
        ("acme", "score", QUERY),
        ("globex", "rerank", "How do I cook?"),
        ("globex", "score", "tax"),
        ("acme", "rerank", "a wall of stone"),
    ]
    solo = list(map(call, jobs))
    assert solo[0] != solo[2]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, jobs)) == solo


@pytest.mark.parametrize("model", ["cross", "minilm", "colbert-pylate"])
def test_a_pair_scores_the_same_in_every_shape_of_request(server, model):
    queries = [QUERY, "soup", "tax"]
    alone = [score(server, *pair, model)[0] for pair in zip(queries, DOCUMENTS, strict=True)]
    assert score(server, queries, DOCUMENTS, model) == alone
    assert score(server, queries, DOCUMENTS, model, padding="max_length") == alone
    assert score(server, ["soup"], DOCUMENTS, model)[1] == alone[1]


@pytest.mark.parametrize("fields", [("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")])
def test_each_spelling_of_score(server, fields):
    reply = ok(server, "/v1/score", model="cross", **dict(zip(fields, (QUERY, DOCUMENTS), strict=True)))
    assert [item["score"] for item in reply["data"]] == score(server, QUERY, DOCUMENTS)


@pytest.mark.parametrize("model", ["minilm", "colbert-stanford"])
def test_a_query_is_billed_once(server, model):
    usage = ok(server, "/rerank", model=model, query=QUERY, documents=DOCUMENTS)["usage"]
    counts = [ok(server, "/tokenize", model=model, prompt=text)["count"] for text in (QUERY, *DOCUMENTS)]
    assert usage["total_tokens"] == sum(counts)


def test_results_are_sorted_and_cut_to_top_n(server):
    scores = score(server, QUERY, DOCUMENTS)
    assert rerank(server, top_n=1) == [
        {"index": 2, "relevance_score": scores[2], "document": {"text": DOCUMENTS[2]}}
    ]
    for top_n in (9, 0, None):
        results = rerank(server, "/v1/rerank", top_n=top_n)
        assert [result["relevance_score"] for result in results] == sorted(scores, reverse=True)
        assert [scores[result["index"]] for result in results] == sorted(scores, reverse=True)


def test_ties_keep_their_order(server):
    results = rerank(server, documents=["oak", {"text": DOCUMENTS[2]}] * 20)
    assert [result["index"] for result in results] == [*range(1, 40, 2), *range(0, 40, 2)]


def test_absent_members_are_omitted(server):
    reply = ok(server, "/rerank", model="cross", query=QUERY, documents=DOCUMENTS, return_documents=False)
    assert reply.keys() == {"id", "model", "usage", "results"}
    assert all(result.keys() == {"index", "relevance_score"} for result in reply["results"])


@pytest.mark.parametrize("model", SCORERS)
def test_the_cohere_sdk_gets_scores_from_0_to_1_in_the_same_order(server, model):
    client = cohere.ClientV2(api_key=server.keys["acme"], base_url=server.url)
    results = client.rerank(model=model, query=QUERY, documents=DOCUMENTS, max_tokens_per_doc=4096).results
    assert [result.index for result in results] == [result["index"] for result in rerank(server, model=model)]
    assert 1 >= results[0].relevance_score > results[1].relevance_score > results[2].relevance_score >= 0


def test_the_older_cohere_client(server):
    client = cohere.Client(api_key=server.keys["acme"], base_url=server.url)
    reply = client.rerank(model="cross", query=QUERY, documents=DOCUMENTS[1:], top_n=1, return_documents=True)
    assert [(result.index, result.document.text) for result in reply.results] == [(1, DOCUMENTS[2])]


@pytest.mark.parametrize("model", ["cross", "minilm", "colbert-modules"])
def test_limits_on_each_text_keep_its_leading_tokens(server, model):
    kept = 50 if model == "colbert-modules" else 100
    body = {"model": model, "query": "red kite river", "documents": [words(750)]}
    assert refused(server, "/rerank", **body)["param"] == "documents[0]"
    response = server.post("/rerank", {**body, "max_tokens_per_query": 2, "max_tokens_per_doc": kept})
    assert (
        response.json()["results"][0]["relevance_score"] == score(server, "red kite", words(kept), model)[0]
    )
    assert response.headers["x-partywall-truncated"] == str(1 + 750 - kept)


def test_a_document_of_punctuation_alone_has_a_score(server):
    assert score(server, QUERY, ["?!", " "], "colbert-stanford")[0] > -20


@pytest.mark.parametrize(
    ("path", "body", "words_of_error"),
    [
        (
            "/score",
            {"queries": ["a", "b"], "documents": ["a", "b", "c"]},
            "one item, or as many as documents",
        ),
        ("/score", {"queries": ["a", "b"], "documents": "a"}, "one item, or as many as documents"),
        ("/score", {"queries": "a", "text_2": "b"}, "text_1 and text_2"),
        ("/score", {"queries": "a", "documents": "b", "items": "c"}, "one of these pairs"),
        ("/score", {"text_1": ["a", ""], "text_2": ["b", "c"]}, "text_1[1] is empty"),
        ("/score", {"queries": "a", "documents": ["b"] * 2049}, "at most 2048"),
        ("/score", {"queries": "a b", "documents": "c d", "truncate_prompt_tokens": 4}, "leave nothing"),
        (
            "/rerank",
            {"query": "a " * 600, "documents": ["b"]},
            "documents[0], with its query, has 604 tokens",
        ),
        ("/tokenize", {"prompt": "a", "text_pair": "b " * 600, "padding": "max_length"}, "with text_pair,"),
        ("/rerank", {"query": "", "documents": ["a"]}, "query is empty"),
        ("/rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("/rerank", {"query": "a", "documents": ["b"], "texts": ["b"]}, "either documents or texts"),
        ("/rerank", {"query": "a", "documents": [{"text": "b", "image": "c"}]}, "documents[0].image"),
        ("/rerank", {"query": "a", "documents": ["b"] * 2049}, "at most 2048"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "max_chunks_per_doc": 2}, "max_chunks_per_doc"),
        ("/rerank", {"query": "a " * 2000, "documents": ["b"] * 2000}, "times the number of documents"),
    ],
)
def test_bad_input_is_refused_by_name(server, path, body, words_of_error):
    assert words_of_error in refused(server, path, model="cross", **body)["message"]
    assert len(rerank(server)) == 3


def test_2048_pairs_in_one_call(server):
    queries, documents = ([f"{letter}{number}" for number in range(2048)] for letter in "qd")
    scores = score(server, queries, documents, "colbert-pylate")
    assert scores[::401] == score(server, queries[::401], documents[::401], "colbert-pylate")


def test_texts_are_ranked_in_the_form_of_text_embeddings_inference(server):
    def ranks(**fields):
        return ok(server, "/rerank", model="cross", query=QUERY, **{"texts": DOCUMENTS} | fields)

    for path, fields in (("/v2/rerank", {}), ("/rerank", {"raw_scores": True})):
        assert ranks(**fields) == [
            {"index": r["index"], "score": r["relevance_score"]} for r in rerank(server, path)
        ]
    assert all(rank["text"] == DOCUMENTS[rank["index"]] for rank in ranks(return_text=True))
    long = {"texts": [f"{words(600)} {QUERY}"], "truncate": True}
    assert ranks(**long, truncation_direction="Left")[0]["score"] > ranks(**long)[0]["score"]
    assert refused(server, "/rerank", model="cross", query=QUERY, texts=long["texts"])["param"] == "texts[0]"
