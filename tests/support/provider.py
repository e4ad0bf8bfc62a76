"""A provider that speaks OpenAI's chat API and Anthropic's Messages, with a real prefix cache and no model.

A token is a word. Each reply is the next one of `script`, or "ok". A model's name lists its quirks.
"""

import asyncio
import json
import re
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

KEY = "sk-provider-secret"
PROVIDER_ID = "provider-id-4711"
BLOCK = 16
LEAST_CACHED = 64
MISS_SECONDS = 0.008
BREAKPOINT = object()


@dataclass
class Answer:
    """Texts may hold MARKER, which becomes the request's own. A call is a tool's place, and its arguments."""

    text: str = ""
    thinking: str = ""
    redacted: str = ""
    calls: list = field(default_factory=list)
    thinks_again: bool = False  # before each call
    finish: str | None = None
    events: list | None = None  # sent in place of all the above
    cut_after: int | None = None
    hold_after: int | None = None  # events, after which it waits for `go_on`
    keep_alive: dict | None = None  # an event that it sends for ever instead
    prompt_tokens: int | None = None


@dataclass
class Failing:
    status: int
    words: str = "failed"
    retry_after: str | None = None
    members: dict = field(default_factory=dict)  # more of the error


def marker_of(body):
    found = re.search(r"<session>([a-z]+)</session>", json.dumps(body))
    return found[1] if found else ""


def laid_out(value):
    """Every word in a part of a request, and its breakpoints."""
    if isinstance(value, dict):
        for key, member in value.items():
            if key not in ("cache_control", "prompt_cache_breakpoint", "type", "role"):
                yield from laid_out(member)
        if "cache_control" in value:
            yield BREAKPOINT
    elif isinstance(value, list):
        for item in value:
            yield from laid_out(item)
    elif isinstance(value, str):
        yield from value.split()


class Provider:
    def __init__(self):
        self.script = deque()
        self.requests, self.headers, self.times = [], [], []
        self.open_streams = 0
        self.go_on = threading.Event()
        self.owner = "someone"
        self.quirks = set()  # of every model
        self._cached = set()

    @property
    def last(self):
        return self.requests[-1]

    def answer(self, *answers):
        self.script.clear()
        self.script.extend(answers)
        self.requests, self.headers, self.times = [], [], []
        self.go_on.set()
        self.go_on = threading.Event()

    @contextmanager
    def running(self):
        """On a thread of its own, so that a test may block."""
        loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:chat/completions|messages|embeddings}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _models(self, _):
        return web.json_response({"data": [{"id": "m", "owned_by": self.owner}]})

    async def _handle(self, request):
        body, route = await request.json(), request.match_info["route"]
        self.requests.append(body)
        self.headers.append(request.headers)
        self.times.append(time.monotonic())
        quirks = self.quirks | set(body["model"].split(","))
        key = request.headers.get("x-api-key" if route == "messages" else "Authorization", "")
        answer = self.script.popleft() if self.script else Answer("ok")
        if key.removeprefix("Bearer ") != KEY:
            answer = Failing(401, f"Incorrect API key provided: {key}")
        elif "no tools" in quirks and "tools" in body:
            answer = Failing(400, "tools are not enabled")
        elif "filters" in quirks and len(self.requests) in (2, 4, 30):
            answer = Failing(400, "content_filter")
        elif "reasons" in quirks and body["max_tokens"] < 16:
            answer = Failing(400, "max_tokens is too low")
        headers = {
            "x-request-id": PROVIDER_ID,
            "x-ratelimit-remaining-tokens": "4711",
            "set-cookie": "a=4711",
        }
        if isinstance(answer, Failing):
            headers |= {"retry-after": answer.retry_after} if answer.retry_after else {}
            error = {"message": f"{answer.words} ({PROVIDER_ID}, {KEY})", **answer.members}
            return web.json_response({"error": error}, status=answer.status, headers=headers)

        prompt, cached, written = self._look_up(body, quirks, at_breakpoints=route == "messages")
        if "timed" in quirks and cached < prompt / 2:
            await asyncio.sleep(MISS_SECONDS)
        if "counts by salt" in quirks:
            cached = self._look_up(body, {"salted"}, at_breakpoints=False)[1]
        if "preamble" in quirks and "<session>" in str(body):  # its own, and cached only at times
            prompt, cached = prompt + 32, cached or 32 * (len(self.requests) % 7 == 0)
        if "flaky" in quirks and len(self.requests) % 5 == 0:  # once the prompt is cached
            raise web.HTTPInternalServerError
        counts = answer.prompt_tokens or prompt, 0 if "no counts" in quirks else cached, written
        if route == "embeddings":
            return web.json_response(answer.events[0] if answer.events else _vectors(body, prompt))
        events = answer.events or (_as_anthropic if route == "messages" else _as_openai)(
            body, answer, *counts
        )
        return await self._stream(request, headers, list(events), answer)

    async def _stream(self, request, headers, events, answer):
        go_on = self.go_on
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **headers})
        await response.prepare(request)
        self.open_streams += 1
        try:
            for count, event in enumerate(events[: answer.cut_after]):
                while count == answer.hold_after and answer.keep_alive:
                    await response.write(f"data: {json.dumps(answer.keep_alive)}\n\n".encode())
                    await asyncio.sleep(0.05)
                if count == answer.hold_after:
                    await asyncio.to_thread(go_on.wait)
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        finally:
            self.open_streams -= 1
        return response

    def _look_up(self, body, quirks, *, at_breakpoints):
        """The prompt's tokens, those that were cached, and those that are written now."""
        schema = body.get("response_format") or body.get("output_config")
        tools = None if "drops tools" in quirks else body.get("tools")
        messages = body.get("messages", [])
        parts = [tools, schema, body.get("system"), messages, body.get("input")]
        if "system last" in quirks:
            parts[3] = sorted(messages, key=lambda message: message["role"] == "system")
        salt = body.get("cache_salt") if "salted" in quirks else None
        late_salt = salt if "salt after tools" in quirks else None
        key, count, ends = hash((body["model"], None if late_salt else salt)), 0, {}
        for index, part in enumerate(parts):
            key = hash((key, late_salt)) if index == 1 else key
            for token in laid_out(part):
                if token is not BREAKPOINT:
                    key, count = hash((key, token)), count + 1
                if count >= LEAST_CACHED and (token is BREAKPOINT if at_breakpoints else count % BLOCK == 0):
                    ends[key] = count
        if "no cache" in quirks:
            return count, 0, 0
        cached = max((end for key, end in ends.items() if key in self._cached), default=0)
        self._cached |= ends.keys()
        return count, cached, max(ends.values(), default=0) - cached if at_breakpoints else 0


def _vectors(body, tokens):
    width = body.get("dimensions", 3)
    data = [{"index": n, "embedding": [float(len(text))] * width} for n, text in enumerate(body["input"])]
    return {"id": PROVIDER_ID, "data": data[::-1], "usage": {"prompt_tokens": tokens}}


def _pieces(text, body):
    return re.findall(".{1,3}", text.replace("MARKER", marker_of(body)), re.DOTALL)


def _as_openai(body, answer, prompt, cached, _):
    head = {"id": PROVIDER_ID, "object": "chat.completion.chunk", "created": 1, "model": PROVIDER_ID}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": piece} for piece in _pieces(answer.thinking, body)]
    deltas += [{"content": piece} for piece in _pieces(answer.text, body)]
    for index, (place, arguments) in enumerate(answer.calls):
        function = {"name": body["tools"][place]["function"]["name"], "arguments": ""}
        deltas.append({"tool_calls": [{"index": index, "id": f"{PROVIDER_ID}{index}", "function": function}]})
        pieces = _pieces(arguments, body)
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": each}}]} for each in pieces]
    yield from (head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
    finish = answer.finish or ("tool_calls" if answer.calls else "stop")
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}
    usage = {"prompt_tokens": prompt, "completion_tokens": 7, "total_tokens": prompt + 7}
    yield head | {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}


def _as_anthropic(body, answer, prompt, cached, written):
    usage = {"input_tokens": prompt - cached - written, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
    message = {"id": PROVIDER_ID, "type": "message", "role": "assistant", "model": PROVIDER_ID, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    blocks = []
    if answer.thinking:
        deltas = [{"type": "thinking_delta", "thinking": each} for each in _pieces(answer.thinking, body)]
        deltas.append({"type": "signature_delta", "signature": f"signed:{answer.thinking}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if answer.redacted:
        blocks.append(({"type": "redacted_thinking", "data": answer.redacted}, []))
    if answer.text:
        deltas = [{"type": "text_delta", "text": each} for each in _pieces(answer.text, body)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for place, arguments in answer.calls:
        if answer.thinks_again:
            deltas = [{"type": "signature_delta", "signature": f"before:{arguments}"}]
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        call = {"type": "tool_use", "id": PROVIDER_ID, "name": body["tools"][place]["name"], "input": {}}
        pieces = _pieces(arguments, body)
        blocks.append((call, [{"type": "input_json_delta", "partial_json": each} for each in pieces]))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = answer.finish or ("tool_use" if answer.calls else "end_turn")
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}
