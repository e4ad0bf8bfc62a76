"""Real servers that keep no tenants apart, as the provider."""

import json

import anthropic
import jsonschema
import pytest

from partywall.checkpoint.hub import find_checkpoint
from tests.support.driving import JUDGEMENT, VERDICT
from tests.support.engines import audit, chat_gguf, llama_cpp, vllm
from tests.support.server import CHAT_MODEL, Server
from tests.system.providers.shapes import CHAT, chat

SUPPORT = "You answer questions about trains, and you are brief. " * 16  # over one of vLLM's blocks of 128
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WINDOW = 1024


def gateway(folder, engine, **settings):
    provider = {"api": "openai", "url": engine.url, "model": "chat", "accept_shared_grammar_cache": True}
    model = {"name": "chat", "max_model_len": WINDOW, "provider": provider | settings}
    return Server(folder, {"models": [model | {"shared_prefixes": [{"text": SUPPORT, "role": "system"}]}]})


def check_the_counts(server):
    def cached(tenant):
        messages = [{"role": "system", "content": SUPPORT}, {"role": "user", "content": "My secret. " * 64}]
        reply = chat(server, "chat", messages, tenant, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    server.keys["new"] = server.cli("tenant", "add", "new").stdout.strip()
    _, repeat, guess = map(cached, ["acme", "acme", "new"])
    assert 128 <= guess <= repeat - 128  # a new tenant hits the declared prefix, and no more
    too_long = chat(server, "chat", [{"role": "user", "content": "1234567 " * 400}], max_tokens=1)
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def check_the_audit(engine, server):
    assert "messages: cleared by timing" in server.output
    assert audit(server.url, server.keys["acme"], server.keys["globex"], "--route", "chat") == "no-leak-found"
    assert audit(engine.url, "one", "another", "--route", "chat") == "leak"


def check_replies(server):
    asked = {"model": "chat", "extra_body": {"temperature": 0}}
    messages = anthropic.Anthropic(base_url=server.url, api_key=server.keys["acme"], max_retries=0).messages
    with messages.stream(messages=QUESTION, max_tokens=24, **asked) as stream:
        assert "Paris" in stream.get_final_text()
    assert (
        "Paris" in server.openai().responses.create(input=QUESTION, max_output_tokens=24, **asked).output_text
    )


def check_a_schema(server):
    (choice,) = server.post(CHAT, JUDGEMENT | {"max_tokens": 100}).json()["choices"]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), VERDICT)


@pytest.mark.parametrize("api", ["openai", pytest.param("anthropic", marks=pytest.mark.soak)])
def test_llama_cpp_with_two_layers_of_the_model(tmp_path, api):
    with (
        llama_cpp(chat_gguf(tmp_path, layers=2), tmp_path, "-c", 2 * WINDOW) as engine,
        gateway(tmp_path, engine, api=api, accept_shared_grammar_cache=False) as server,
    ):
        check_the_counts(server)


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_llama_cpp(gguf, tmp_path):
    with (
        llama_cpp(gguf, tmp_path, "-c", 2 * WINDOW, "-t", 2) as engine,
        gateway(tmp_path, engine) as server,
    ):
        check_replies(server)
        check_a_schema(server)
        check_the_counts(server)
        check_the_audit(engine, server)


@pytest.mark.vllm
@pytest.mark.timeout(2400)
def test_vllm(tmp_path):
    flags = ["--max-model-len", WINDOW, "--enable-prompt-tokens-details"]
    with vllm(find_checkpoint(CHAT_MODEL).folder, tmp_path, *flags) as engine:
        with gateway(tmp_path, engine) as server:
            assert "each image has a scoped uuid" in server.output
            check_replies(server)
            check_a_schema(server)
            check_the_counts(server)
            check_the_audit(engine, server)
        with gateway(tmp_path, engine, isolation="cache_salt") as server:
            assert "messages: cleared by timing" in server.output
        with pytest.raises(AssertionError, match="user_id doesn't isolate there"):
            gateway(tmp_path, engine, isolation="user_id")
