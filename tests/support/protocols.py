"""One conversation, written and read in each of the three chat protocols."""

import json
from dataclasses import dataclass, field

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]


def hello(path, max_tokens=200, **fields):
    """The simplest body."""
    return body_for(path, HELLO, max_tokens=max_tokens) | fields


def body_for(path, messages, tools=(), choice="auto", schema=None, max_tokens=200):
    """The arguments are in chat's form, and `choice` may be a tool's name."""
    write = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[path]
    return write(messages, [tool["function"] for tool in tools], choice, schema, max_tokens)


def _chat(messages, functions, choice, schema, max_tokens):
    named = {"type": "function", "function": {"name": choice}}
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choice if choice in ("auto", "none", "required") else named,
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "max_tokens": max_tokens,
    }


def _responses(messages, functions, choice, schema, max_tokens):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": message["content"],
                }
            )
            continue
        if reasoning := message.get("reasoning"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
        if message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        items += [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls", ())
        ]
    opens_with_system = items[0].get("role") == "system"
    return {
        "instructions": items.pop(0)["content"] if opens_with_system else None,
        "input": items,
        "tools": [{"type": "function", **function} for function in functions],
        "tool_choice": choice
        if choice in ("auto", "none", "required")
        else {"type": "function", "name": choice},
        "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        "max_output_tokens": max_tokens,
    }


def _messages(messages, functions, choice, schema, max_tokens):
    turns = []
    for message in messages:
        role, text = message["role"], message["content"]
        blocks = [{"type": "thinking", "thinking": message["reasoning"]}] if message.get("reasoning") else []
        if role == "tool":
            blocks.append({"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text})
        elif text:
            blocks.append({"type": "text", "text": text})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if role in ("tool", "user") and turns and turns[-1]["content"][-1]["type"] == "tool_result":
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": "user" if role == "tool" else role, "content": blocks})
    policy = {"type": {"required": "any"}.get(choice, choice)}
    return {
        "system": turns.pop(0)["content"] if turns[0]["role"] == "system" else None,
        "messages": turns,
        "tools": [
            {"input_schema" if key == "parameters" else key: value for key, value in f.items()}
            for f in functions
        ],
        "tool_choice": policy if choice in ("auto", "none", "required") else {"type": "tool", "name": choice},
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        "max_tokens": max_tokens,
    }


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list  # of names and arguments
    was_cut: bool
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int = field(repr=False)


def answer_of(response):
    assert response.status_code == 200, response.text
    body = response.json()
    usage = body["usage"]
    if "choices" in body:
        (choice,) = body["choices"]
        message = choice["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return Answer(
            text=message["content"] or "",
            reasoning=message.get("reasoning", ""),
            calls=[(call["name"], _parsed(call["arguments"])) for call in calls],
            was_cut=choice["finish_reason"] == "length",
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            output_tokens=usage["completion_tokens"],
        )
    if "output" in body:
        parts = [part for item in body["output"] for part in item.get("content", ())]
        return Answer(
            text="".join(part["text"] for part in parts if part["type"] == "output_text"),
            reasoning="".join(part["text"] for part in parts if part["type"] == "reasoning_text"),
            calls=[
                (item["name"], _parsed(item["arguments"])) for item in body["output"] if "arguments" in item
            ],
            was_cut=body["status"] == "incomplete",
            prompt_tokens=usage["input_tokens"],
            cached_tokens=usage["input_tokens_details"]["cached_tokens"],
            output_tokens=usage["output_tokens"],
        )
    return Answer(
        text="".join(block.get("text", "") for block in body["content"]),
        reasoning="".join(block.get("thinking", "") for block in body["content"]),
        calls=[(block["name"], block["input"]) for block in body["content"] if block["type"] == "tool_use"],
        was_cut=body["stop_reason"] == "max_tokens",
        prompt_tokens=usage["input_tokens"] + usage["cache_read_input_tokens"],
        cached_tokens=usage["cache_read_input_tokens"],
        output_tokens=usage["output_tokens"],
    )


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def frames(response):
    """Each event's name, which may be None, and its data as text."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    found = [
        dict(line.split(": ", 1) for line in frame.split("\n"))
        for frame in response.text.split("\n\n")
        if frame
    ]
    return [(frame.get("event"), frame["data"]) for frame in found]


def events_of(response):
    return [json.loads(data) for _, data in frames(response) if data != "[DONE]"]


def ignored(response):
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get("x-partywall-ignored", "").split(", ")))


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]
