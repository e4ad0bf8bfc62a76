"""Real client libraries, with only the URL and the key changed."""

from importlib.resources import files
from typing import Literal

import cohere
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

from examples.rag import CHAT, EMBED, RERANK

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
TEXTS = ["Bananas are yellow.", "Oslo lies on a fjord.", "Paris is the capital of France."]


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


class Lookup(BaseModel):
    """Look a place up."""

    place: Place
    exact: bool


@pytest.fixture(scope="module")
def vectors(server):
    replies = [server.post("/v1/embeddings", {"model": EMBED, "input": text}).json() for text in TEXTS]
    return [pytest.approx(reply["data"][0]["embedding"], rel=1e-6) for reply in replies]


@pytest.fixture
def langchain(server):
    return ChatOpenAI(
        model=CHAT, base_url=f"{server.url}/v1", api_key=server.keys["acme"], temperature=0, max_tokens=100
    )


@pytest.fixture
def llama_index(server):
    access = {"api_base": f"{server.url}/v1", "api_key": server.keys["acme"], "context_window": 1024}
    return lambda **settings: OpenAILike(model=CHAT, temperature=0, **access, **settings)


def test_openai_lists_models_and_embeds_in_base64(server, vectors):
    client = server.openai()
    assert {model.id for model in client.models.list()} == {CHAT, EMBED, RERANK}
    assert client.models.retrieve(EMBED).id == EMBED
    assert [item.embedding for item in client.embeddings.create(model=EMBED, input=TEXTS).data] == vectors


def test_openai_parses_a_format_and_raises_when_it_is_cut(server):
    ask = {"model": CHAT, "messages": MESSAGES, "temperature": 0, "response_format": Place}
    parse = server.openai().chat.completions.parse
    assert parse(**ask).choices[0].message.parsed == Place(city="Paris")
    with pytest.raises(openai.LengthFinishReasonError):
        parse(**ask, max_tokens=2)


def test_openai_streams_a_call_and_sends_it_back_as_it_got_it(server):
    completions = server.openai().chat.completions
    ask = {"model": CHAT, "temperature": 0, "tools": [openai.pydantic_function_tool(Lookup)]}
    with completions.stream(
        **ask, messages=MESSAGES, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lookup)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
    reply = completions.create(**ask, messages=[*MESSAGES, message, result], max_tokens=4)
    assert reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("version", [cohere.Client, cohere.ClientV2])
def test_cohere_reranks(server, version):
    client = version(api_key=server.keys["acme"], base_url=server.url)
    best, second = client.rerank(model=RERANK, query=QUESTION, documents=TEXTS, top_n=2).results
    assert best.index == 2
    assert best.relevance_score > second.relevance_score
    if version is cohere.ClientV2:
        assert 0 <= second.relevance_score < best.relevance_score <= 1


def test_a_text_embeddings_inference_request_goes_to_the_only_reranker(server):
    assert server.post("/rerank", {"query": QUESTION, "texts": TEXTS}).json()[0]["index"] == 2


def test_langchain_chats_and_streams(langchain):
    whole = langchain.invoke(QUESTION, max_tokens=8)
    assert "Paris" in whole.content
    assert "".join(chunk.content for chunk in langchain.stream(QUESTION, max_tokens=8)) == whole.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert langchain.with_structured_output(Place, method=method).invoke(QUESTION) == Place(city="Paris")


def test_langchain_gathers_a_streamed_call_and_returns_its_result(langchain):
    first, *rest = langchain.bind_tools([Lookup], tool_choice="Lookup").stream(QUESTION)
    message = sum(rest, first)
    (call,) = message.tool_calls
    Lookup.model_validate(call["args"])
    history = [HumanMessage(QUESTION), message, ToolMessage("Paris", tool_call_id=call["id"])]
    assert langchain.bind_tools([Lookup]).invoke(history, max_tokens=4).content


def test_langchain_embeds_text_and_is_told_not_to_send_tiktoken_ids(server, vectors, monkeypatch):
    access = {"model": EMBED, "base_url": f"{server.url}/v1", "api_key": server.keys["acme"]}
    assert OpenAIEmbeddings(**access, check_embedding_ctx_length=False).embed_documents(TEXTS) == vectors

    # LlamaIndex ships the table that tiktoken would download.
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(files("llama_index.core") / "_static" / "tiktoken_cache"))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**access).embed_documents(TEXTS)


def test_llama_index_completes_by_default_and_chats_when_told(llama_index):
    completing, prompt = llama_index(max_tokens=6), "One, two, three, four,"
    assert "five" in completing.complete(prompt).text
    assert "five" in list(completing.stream_complete(prompt))[-1].text
    chatting = llama_index(max_tokens=8, is_chat_model=True)
    assert "Paris" in list(chatting.stream_chat([ChatMessage(QUESTION)]))[-1].message.content


def test_llama_index_calls_a_tool(llama_index):
    def population(city: Literal["Paris", "Oslo"]) -> str:
        """How many people live in a city."""
        return f"many in {city}"

    llm = llama_index(max_tokens=100, is_chat_model=True, is_function_calling_model=True)
    reply = llm.predict_and_call([FunctionTool.from_defaults(population)], "Paris?", tool_required=True)
    assert reply.response == "many in Paris"


def test_llama_index_gets_embeddings_in_order(server, vectors):
    embedder = OpenAILikeEmbedding(model_name=EMBED, api_base=f"{server.url}/v1", api_key=server.keys["acme"])
    assert embedder.get_text_embedding_batch(TEXTS) == vectors
