"""What the tests of providers send."""

import json

DECLARED = " ".join(f"rule{n}" for n in range(128))
FOR_ACME = " ".join(f"acme{n}" for n in range(128))
APIS = ["openai", "anthropic"]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Looks it up.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY, "strict": True}}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def chat(server, model, messages=HELLO, tenant="acme", **fields):
    return server.post(CHAT, {"model": model, "messages": messages, **fields}, tenant)


def events_of(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
