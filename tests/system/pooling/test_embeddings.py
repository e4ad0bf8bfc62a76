import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.support.texts import DOCUMENTS, words
from tests.system.pooling.calls import embed, ok, refused


def test_the_openai_sdk_gets_the_same_numbers_through_base64(server):
    reply = server.openai().embeddings.create(model="minilm", input=DOCUMENTS)
    assert np.array_equal(np.float32([item.embedding for item in reply.data]), embed(server, DOCUMENTS))
    assert (reply.object, reply.model, reply.data[0].object) == ("list", "minilm", "embedding")
    counts = [ok(server, "/tokenize", model="minilm", prompt=text)["count"] for text in DOCUMENTS]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(counts)


def test_base64_is_little_endian_float32(server):
    reply = ok(server, "/v1/embeddings", model="minilm", input="oak", encoding_format="base64")
    raw = base64.b64decode(reply["data"][0]["embedding"])
    assert len(raw) == 1536
    assert raw == embed(server, "oak").astype("<f4").tobytes()


def test_langchain_works_once_it_sends_text(server):
    client = OpenAIEmbeddings(
        model="minilm",
        base_url=f"{server.url}/v1",
        api_key=server.keys["acme"],
        check_embedding_ctx_length=False,
    )
    assert np.array_equal(np.float32(client.embed_documents(DOCUMENTS)), embed(server, DOCUMENTS))


@pytest.mark.parametrize("ids", [[15339, 1917], [101, 100257, 102], [101, -1], [101, 2**63]])
def test_ids_of_another_tokenizer_are_refused(server, ids):
    error = refused(server, "/v1/embeddings", model="minilm", input=[[101, 102], ids])
    assert "check_embedding_ctx_length=False" in error["message"]
    assert error["param"] == "input[1]"


@pytest.mark.parametrize("model", ["minilm", "xlmr-dense"])
def test_the_ids_of_tokenize_give_the_vector_of_their_text(server, model):
    ids = ok(server, "/tokenize", model=model, prompt="red kite")["tokens"]
    expected = embed(server, "red kite", model)
    assert np.array_equal(embed(server, ids, model), expected)
    assert np.array_equal(embed(server, [ids, ids], model)[1:], expected)


def test_padding_with_left_truncation_keeps_the_content(server):
    texts, fitting = ["red kite", "tax form"], {"truncate_prompt_tokens": 8, "truncation_side": "left"}
    vectors = embed(server, texts, padding="max_length", **fitting)
    assert np.array_equal(vectors, embed(server, texts))
    assert vectors[0] @ vectors[1] < 0.5
    reply = ok(server, "/v1/embeddings", model="minilm", input=texts, padding="max_length", **fitting)
    assert reply["usage"]["prompt_tokens"] == 8


def test_a_cut_is_reported_and_takes_the_asked_side(server):
    body = {"model": "minilm", "input": ["oak elm ash pear", "lamp"], "truncate_prompt_tokens": 4}
    assert server.post("/v1/embeddings", body).headers["x-partywall-truncated"] == "2"
    assert "x-partywall-truncated" not in server.post("/v1/embeddings", {**body, "input": "lamp"}).headers
    for side, kept in (("right", "oak elm"), ("left", "ash pear")):
        cut = embed(server, "oak elm ash pear", truncate_prompt_tokens=4, truncation_side=side)
        assert np.array_equal(cut, embed(server, kept))


def test_a_model_can_truncate_by_default(server):
    response = server.post("/v1/embeddings", {"model": "small-batches", "input": words(298)})
    assert (response.status_code, response.headers["x-partywall-truncated"]) == (200, "44")


def test_left_truncation_keeps_a_checkpoints_prompt(server):
    def tokens(text, **body):
        return ok(server, "/tokenize", model="xlmr-dense", prompt=text, return_offsets_mapping=True, **body)

    short = tokens("c")
    cut = tokens("a b c", truncate_prompt_tokens=short["count"], truncation_side="left")
    assert cut["tokens"] == short["tokens"]
    assert cut["offset_mapping"][-2] == [4, 5]


def test_parallel_requests_equal_solo(server):
    solo = embed(server, DOCUMENTS[0])
    with ThreadPoolExecutor(4) as pool:
        for vector in pool.map(lambda _: embed(server, DOCUMENTS[0]), range(10)):
            assert np.array_equal(vector, solo)


@pytest.mark.parametrize("model", ["minilm", "xlmr-dense"])
def test_a_vector_has_the_same_bits_in_any_batch(server, model):
    texts = [words(count, count) for count in (1, 140, 7, 8, 33, 2, 127, 64, 5)]
    solo = np.concatenate([embed(server, text, model, truncate_prompt_tokens=-1) for text in texts])
    assert np.array_equal(embed(server, texts, model, truncate_prompt_tokens=-1), solo)
    assert np.array_equal(embed(server, texts[::-1], model, truncate_prompt_tokens=-1), solo[::-1])


def test_an_input_above_the_batch_budget_is_served(server):
    texts = ["oak", words(98), "elm"]
    assert np.array_equal(embed(server, texts, "small-batches"), embed(server, texts))


def test_a_repeated_text_keeps_its_own_index(server):
    oak, vectors = embed(server, ["oak"]), embed(server, ["elm", "oak", "ash"])
    assert np.array_equal(vectors, np.concatenate([embed(server, "elm"), oak, embed(server, "ash")]))


def test_batches_with_one_request_id_get_their_own_vectors(server):
    batches = [[words(20, seed) for seed in range(start, start + 6)] for start in (0, 6)]
    label = {"request_id": "job-1", "headers": {"X-Request-Id": "job-1"}}
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda texts: embed(server, texts, **label), batches))
    assert np.array_equal(together, [embed(server, texts) for texts in batches])


def test_one_word_among_longer_inputs_is_a_unit_vector(server):
    lamps = embed(server, [text for seed in range(50) for text in ("lamp", words(12, seed))])[::2]
    assert lamps.shape == (50, 384)
    assert np.allclose(np.linalg.norm(lamps, axis=1), 1, atol=1e-6)
    assert (lamps == lamps[0]).all()


def test_capitals_are_not_unknown_tokens(server):
    assert np.array_equal(embed(server, "Oslo Harbour"), embed(server, "oslo harbour"))
    assert 100 not in ok(server, "/tokenize", model="minilm", prompt="Oslo Harbour")["tokens"]


def test_a_typed_control_token_stays_text(server):
    assert np.array_equal(embed(server, "oak [SEP] elm"), embed(server, "oak [ sep ] elm"))


def test_2048_inputs_come_back_in_order(server):
    texts = [f"n{number}" for number in range(2048)]
    vectors = embed(server, texts, "bert-bare")
    assert len(np.unique(vectors, axis=0)) == 2048
    assert np.array_equal(vectors[::401], embed(server, texts[::401], "bert-bare"))


@pytest.mark.parametrize(
    ("body", "param", "words_of_error"),
    [
        ({"input": ""}, "input", "input is empty"),
        ({"input": []}, "input", "input is empty"),
        ({"input": ["pear", ""]}, "input[1]", "input[1] is empty"),
        ({"input": [[]]}, "input[0]", "input[0] is empty"),
        ({"input": [None, "pear"]}, "input[0]", "input[0]"),
        ({"input": ["pear", words(600)]}, "input[1]", "input[1] has 602 tokens"),
        ({"input": ["oak"] * 2049}, "input", "at most 2048 inputs"),
        ({"input": ["oak"] * 6000}, "input", "at most 2048 inputs"),
        ({"input": "oak " * 600_000, "truncate_prompt_tokens": -1}, "input", "more than 2097152 bytes"),
        ({"dimensions": 128}, "dimensions", "Matryoshka"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"normalize": False}, "normalize", "not supported"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "from 1 to 256"),
        ({"truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "from 1 to 256"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "leave nothing"),
    ],
)
def test_bad_input_is_refused_by_name(server, body, param, words_of_error):
    error = refused(server, "/v1/embeddings", **{"model": "minilm", "input": "oak", **body})
    assert error["param"] == param
    assert words_of_error in error["message"]
    assert embed(server, "oak").shape == (1, 384)


def test_the_vectors_of_tokens_have_a_limit(server):
    error = refused(server, "/pooling", model="minilm", input=[words(254)] * 129, task="token_embed")
    assert "at most 32768 tokens" in error["message"]


def test_a_tokenizer_with_no_pad_token_cannot_pad(server):
    assert (
        refused(server, "/v1/embeddings", model="no-pad", input="oak", padding="max_length")["param"]
        == "padding"
    )
    assert embed(server, "oak", "no-pad").shape == (1, 36)


@pytest.mark.parametrize(
    ("path", "model", "body"),
    [
        ("/v1/completions", "minilm", {"prompt": "oak"}),
        ("/v1/chat/completions", "cross", {"messages": [{"role": "user", "content": "oak"}]}),
        ("/v1/embeddings", "cross", {"input": "oak"}),
        ("/v1/embeddings", "colbert", {"input": "oak"}),
        ("/pooling", "colbert", {"input": "oak", "task": "embed"}),
        ("/classify", "minilm", {"input": "oak"}),
        ("/rerank", "roberta-classes", {"query": "oak", "documents": ["elm"]}),
    ],
)
def test_the_wrong_task_for_a_model_is_refused(server, path, model, body):
    error = refused(server, path, model=model, **body)
    assert error["code"] == "wrong_task"
    assert f"{model} cannot do this" in error["message"]
