"""A small server as strict as OpenAI and Anthropic, with the fields that their SDKs declare.

Like them it lays out tools, then the schema, then the messages. One word is one token.
"""

import json
from dataclasses import dataclass

from aiohttp import web
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.audit.small_server import CHAT, KEY_A, KEY_B, MESSAGES, RESPONSES, SmallServer, common_length

PARAMS = {
    CHAT: CompletionCreateParamsStreaming,
    RESPONSES: ResponseCreateParamsStreaming,
    MESSAGES: MessageCreateParamsStreaming,
}
BREAKPOINT = "<breakpoint>"


def refuse(message):
    raise web.HTTPBadRequest(text=json.dumps({"error": {"message": message}}))


def words_in(value):
    """The words of every description and text, and a mark after each item that has a breakpoint."""
    if isinstance(value, list):
        return [word for item in value for word in words_in(item)]
    if not isinstance(value, dict):
        return []
    if len(value.get("description", "")) >= 1024:
        refuse("a description is too long")
    texts = [value.get(name) for name in ("description", "text", "content")]
    own = [word for text in texts if isinstance(text, str) for word in text.split()]
    return own + words_in(list(value.values())) + [BREAKPOINT] * ("cache_control" in value)


@dataclass
class HostedServer(SmallServer):
    routes: tuple = (CHAT, RESPONSES, MESSAGES)
    limit: int = 400
    unmarked: tuple = ()  # the parts that come before the tenant's marker
    dropped: tuple = ()  # the parts that never enter the prompt
    refused: tuple = ()
    refusal: int = 400
    uncached_routes: tuple = ()
    shortest_cached: int = 0
    reasons: bool = False
    tokens_per_word: int = 1
    billed: int = 0

    def tenant(self, request):
        if request.path != MESSAGES and self.routes != (MESSAGES,):
            return super().tenant(request)
        if "anthropic-version" not in request.headers or request.headers.get("x-api-key") not in (
            KEY_A,
            KEY_B,
        ):
            raise web.HTTPUnauthorized
        return request.headers["x-api-key"]

    def validate(self, path, body):
        if unknown := body.keys() - PARAMS[path].__annotations__.keys():
            # Like some proxies, it doesn't say which on Messages.
            refuse("unknown field" if path == MESSAGES else f"unknown field {min(unknown)}")
        if path == RESPONSES and (body["max_output_tokens"] < 16 or body["store"]):
            refuse("out of range")
        if self.reasons and "max_tokens" in body:
            refuse("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if self.reasons and "temperature" in body:
            refuse("Unsupported value: 'temperature' does not support 0 with this model.")

    async def handle(self, request):
        tenant, body, path = self.tenant(request), await request.json(), request.path
        self.bodies.append(body)
        self.validate(path, body)
        parts = {
            "tools": words_in(body.get("tools")),
            "schema": words_in([body.get(name) for name in ("response_format", "text", "output_config")]),
            "text": words_in(body.get("messages") or [{"text": body["input"]}]),
        }
        if any(parts[name] for name in self.refused):
            return web.Response(status=self.refusal)
        marked = [
            word if name in self.unmarked or word == BREAKPOINT else (tenant, word)
            for name, words in parts.items()
            if name not in self.dropped
            for word in words
        ]
        prompt = [word for word in marked if word != BREAKPOINT]
        if len(prompt) > self.limit and "truncates" not in self.faults:
            if "error-event" in self.faults and body.get("stream"):
                return self.events([*self.stream(path, "", {}), {"type": "error", "message": "too long"}])
            refuse("too long")
        prompt = prompt[: self.limit]
        cached, written = self.use_cache(path, marked, prompt)
        total = len(prompt) * self.tokens_per_word
        self.billed += total
        usage = {
            CHAT: {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached}},
            RESPONSES: {"input_tokens": total, "input_tokens_details": {"cached_tokens": cached}},
            MESSAGES: {
                "input_tokens": total - cached - written,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": written,
            },
        }[path]

        earlier, self.last_prompt = self.last_prompt, parts["text"]
        if body.get("stream"):
            text = " ".join((earlier if "mixes-streams" in self.faults else parts["text"])[:16])
            return self.events(self.stream(path, text, usage))
        if path == CHAT:
            return web.json_response({"choices": [{"message": {"content": None}}], "usage": usage})
        cut = parts["tools"] or parts["schema"]  # inside JSON, with no item to show
        text = [{"text": " ".join(parts["text"][:6])}]
        if path == RESPONSES:
            output = [] if cut else [{"id": f"msg_{len(self.bodies)}", "content": text}]
            return web.json_response({"output": output, "error": None, "usage": usage})
        return web.json_response({"content": [] if cut else text, "usage": usage})

    def use_cache(self, path, marked, prompt):
        """The tokens read and written. Messages keeps only what ends at a breakpoint."""
        pool = self.pools[path]
        if path in self.uncached_routes:
            return 0, 0
        if path == MESSAGES:
            marks = [index for index, word in enumerate(marked) if word == BREAKPOINT]
            entries = [prompt[: index - earlier] for earlier, index in enumerate(marks)]
            entries = [entry for entry in entries if len(entry) >= self.shortest_cached]
            cached = max((len(entry) for entry in entries if entry in pool), default=0)
            pool.extend(entries)
            return cached, max(map(len, entries), default=0) - cached
        cached = max((common_length(prompt, old) for old in pool), default=0)
        pool.append(prompt)
        return cached * (cached >= self.shortest_cached), 0

    def stream(self, path, text, usage):
        if path == CHAT:
            return [{"choices": [{"delta": {"content": char}}]} for char in text]
        if path == RESPONSES:
            deltas = [{"type": "response.output_text.delta", "delta": char} for char in text]
            return [*deltas, {"type": "response.incomplete", "response": {"output": [], "usage": usage}}]
        deltas = [{"type": "content_block_delta", "delta": {"text": char}} for char in text]
        return [{"type": "message_start", "message": {"content": [], "usage": usage}}, *deltas]

    def events(self, events):
        return web.Response(text="".join(f"event: any\ndata: {json.dumps(event)}\n\n" for event in events))
