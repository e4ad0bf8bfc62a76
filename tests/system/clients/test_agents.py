"""Clients of Responses and Messages: a forced call and a second turn, streamed and not.

The model is small and rambles, so they set a temperature of 0, and some a length. All else is their default.
"""

from typing import Literal

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel

from examples.rag import CHAT

QUESTION, FOLLOW_UP = "What is the capital of France?", "What is the capital of Norway?"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    for vendor, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", server.keys["acme"])
    agents.set_tracing_disabled(True)  # which would call OpenAI


@both_ways
def test_openai_responses(stream):
    responses = openai.OpenAI().responses

    def ask(**fields):
        if not stream:
            return responses.parse(model=CHAT, temperature=0, **fields)
        with responses.stream(model=CHAT, temperature=0, **fields) as events:
            return events.get_final_response()

    tools = [openai.pydantic_function_tool(Place)]
    first = ask(input=QUESTION, tools=tools, tool_choice={"type": "function", "name": "Place"})
    (call,) = first.output
    assert isinstance(call.parsed_arguments, Place)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Paris"}
    by_id = ask(previous_response_id=first.id, input=[result], text_format=Place)
    resent = ask(input=[{"role": "user", "content": QUESTION}, *first.output, result], text_format=Place)
    assert by_id.output_parsed == resent.output_parsed == Place(city="Paris")
    assert resent.usage.input_tokens_details.cached_tokens > 0
    assert responses.retrieve(by_id.id).output_text == by_id.output_text
    responses.delete(by_id.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(by_id.id)


@both_ways
def test_anthropic(stream):
    messages = anthropic.Anthropic().messages

    def ask(turns, **fields):
        fields |= {"model": CHAT, "messages": turns, "max_tokens": 60, "extra_body": {"temperature": 0}}
        if not stream:
            return messages.create(**fields)
        with messages.stream(**fields) as events:
            return events.get_final_message()

    tools, turns = (
        [{"name": "look_up", "input_schema": Place.model_json_schema()}],
        [{"role": "user", "content": QUESTION}],
    )
    first = ask(turns, tools=tools, tool_choice={"type": "tool", "name": "look_up"})
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "look_up")
    Place.model_validate(call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Paris"}
    turns += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(turns, tools=tools)
    assert second.content[0].text
    assert second.usage.cache_read_input_tokens > 0
    count = messages.count_tokens(model=CHAT, messages=turns, tools=tools).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens


@both_ways
async def test_the_openai_agents_sdk(stream):
    model, looked_up = f"openai/{CHAT}", []  # it takes what stands before a slash for a provider
    agents.set_default_openai_client(openai.AsyncOpenAI())  # its own would outlive this test's event loop

    @agents.function_tool
    def look_up(city: Literal["Paris", "Oslo"]) -> str:
        """What is known of a city."""
        looked_up.append(city)
        return f"{city} is a capital."

    async def run(agent, items):
        if not stream:
            return await agents.Runner.run(agent, items)
        result = agents.Runner.run_streamed(agent, items)
        async for _ in result.stream_events():
            pass
        return result

    settings = agents.ModelSettings(tool_choice="look_up", temperature=0)
    first = await run(
        agents.Agent(
            "Guide", instructions="Be brief.", model=model, tools=[look_up], model_settings=settings
        ),
        QUESTION,
    )
    assert looked_up
    assert first.final_output
    typed = agents.Agent(
        "Guide", model=model, output_type=Place, model_settings=agents.ModelSettings(temperature=0)
    )
    second = await run(typed, [*first.to_input_list(), {"role": "user", "content": FOLLOW_UP}])
    assert isinstance(second.final_output, Place)


@both_ways
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_pydantic_ai(provider, stream):
    agent = pydantic_ai.Agent(
        f"{provider}:{CHAT}", instructions="Be brief.", model_settings={"extra_body": {"temperature": 0}}
    )

    async def run(prompt, **settings):
        if not stream:
            result = await agent.run(prompt, **settings)
            return result.output, result.all_messages()
        async with agent.run_stream(prompt, **settings) as result:
            return await result.get_output(), result.all_messages()

    place, history = await run(QUESTION, output_type=Place)  # which it gets by forcing a call
    assert isinstance(place, Place)
    assert {part.part_kind for part in history[1].parts} == {"tool-call"}
    text, history = await run(FOLLOW_UP, message_history=history, model_settings={"max_tokens": 32})
    assert text == history[-1].parts[0].content != ""
