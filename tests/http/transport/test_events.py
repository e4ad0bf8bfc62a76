"""An event's size says nothing of its token's length, and a stream that fails says so."""

import asyncio
import json

import anthropic
import openai
import pytest

from partywall.core.errors import Fault
from partywall.core.jobs import ControlToken, Delta, Ending, Usage
from partywall.http.transport import events
from partywall.text.vocabulary import MARKERS
from tests.support.families import TIME
from tests.support.protocols import (
    CHAT,
    HELLO,
    MESSAGES,
    PATHS,
    RESPONSES,
    body_for,
    events_of,
    frames,
    hello,
)
from tests.support.scripted import scripted

COMPLETIONS = "/v1/completions"
SHORT, LONG = ["a", "b", "c"], ["wonderful", '\n"猫\x01', "x" * 20]


async def sizes(tokenizer, path, tokens, **fields):
    """The size of each event of a reply of reasoning, text and a call, which are made of these tokens."""
    arguments = [json.dumps(token)[1:-1] for token in tokens]
    call = ["<tool_call>", '{"name": "get_time", "arguments": {"a": "', *arguments, '"}}']
    pieces = tokens if path == COMPLETIONS else ["<think>", *tokens, "</think>", *tokens, *call]

    async def generate(admitted):
        offset = 0
        for piece in pieces:
            controls = (ControlToken(offset, piece, is_shown=True),) if piece in MARKERS else ()
            yield Delta(0, Usage(), piece, controls=controls)
            offset += len(piece)
        yield Ending(0, Usage(), "stop")

    body = {"prompt": "a"} if path == COMPLETIONS else body_for(path, HELLO, [TIME])
    async with scripted(tokenizer, "thinks") as model:
        model.generate = generate
        response = await model.http.post(path, json=body | {"stream": True} | fields)
    # The last of a response repeats all of it, and shows its length to the nearest 64 bytes.
    return [
        len(data.encode()) % 64 if name == "response.completed" else len(data.encode())
        for name, data in frames(response)
    ]


@pytest.mark.parametrize("path", [*PATHS, COMPLETIONS])
async def test_short_and_long_tokens_make_events_of_the_same_sizes(tokenizer, path):
    assert await sizes(tokenizer, path, SHORT) == await sizes(tokenizer, path, LONG)
    plain = {"stream_options": {"include_obfuscation": False}}
    assert await sizes(tokenizer, path, SHORT, **plain) != await sizes(tokenizer, path, LONG, **plain)


@pytest.mark.parametrize(
    ("text", "padding"), [("a", 63), ("\n", 62), ("猫", 61), ("a" * 64, 0), ("a" * 65, 63)]
)
def test_the_escaped_delta_and_its_padding_are_a_multiple_of_64_bytes(text, padding):
    event = events.ServerEvent({"delta": text}, generated=[text])
    plain, padded = (events._frame(event, padded) for padded in (False, True))
    assert len(padded) - len(plain) == padding
    assert json.loads(padded.removeprefix(b"data: ")) == {"delta": text}


async def fail():
    raise Fault("The engine broke.")


async def test_a_failure_in_mid_stream_is_told_in_each_protocols_way(tokenizer):
    async with scripted(tokenizer, "plain", "Hello") as model:
        model.after_first_token = fail
        chat, responses, messages = [
            await model.http.post(path, json=hello(path, stream=True)) for path in PATHS
        ]
        assert [(await model.http.post(path, json=hello(path))).status_code for path in PATHS] == [500] * 3
        with pytest.raises(openai.APIError, match="broke"):
            [event async for event in await model.openai.responses.create(input="a", stream=True)]
        with pytest.raises(anthropic.APIStatusError, match="broke"):
            async with model.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
                await stream.get_final_message()
        failed = events_of(responses)[-1]["response"]
        assert (await model.http.get(f"{RESPONSES}/{failed['id']}")).status_code == 404

    assert events_of(chat)[-1]["error"]["code"] == "internal_error"
    assert "[DONE]" not in chat.text
    assert [name for name, _ in frames(responses)][-2:] == ["error", "response.failed"]
    assert (failed["status"], failed["error"]["message"]) == ("failed", "The engine broke.")
    assert frames(messages)[-1][0] == "error"
    assert events_of(messages)[-1]["error"] == {"type": "api_error", "message": "The engine broke."}


@pytest.mark.parametrize(
    ("path", "last"), [(CHAT, None), (RESPONSES, "response.failed"), (MESSAGES, "error")]
)
async def test_a_suspension_ends_a_stream_in_its_own_protocol(tokenizer, path, last):
    async with scripted(tokenizer, "plain", "Hello") as model:

        async def suspend():
            model.server.tenancy.store.suspend("acme")
            await asyncio.Event().wait()

        model.after_first_token = suspend
        name, data = frames(await model.http.post(path, json=hello(path, stream=True)))[-1]
    assert (name, "suspended" in data) == (last, True)


async def test_messages_are_pinged_during_a_silence(tokenizer, monkeypatch):
    monkeypatch.setattr(events, "PING_SECONDS", 0.01)
    async with scripted(tokenizer, "plain", "Hello") as model:
        pinged, names = asyncio.Event(), []
        model.after_first_token = pinged.wait
        async with model.http.stream("POST", MESSAGES, json=hello(MESSAGES, stream=True)) as response:
            async for line in response.aiter_lines():
                names += [line.removeprefix("event: ")] if line.startswith("event: ") else []
                if names.count("ping") == 2:
                    pinged.set()
    assert (names[0], names[-1]) == ("message_start", "message_stop")
