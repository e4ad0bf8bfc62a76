"""A small server that speaks as vLLM, SGLang or llama.cpp does, with faults that can be switched on.

It has a real prefix cache and no model: every reply is `reply`, and a vector is [sum of ids, count].
"""

import asyncio
import json
import secrets
import socket
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise, takewhile

from aiohttp import web

BLOCK = 16
EOS = 2
REPLY = "Good fences make good neighbours, or so they say."


def common_length(first, second):
    return sum(takewhile(bool, map(int.__eq__, first, second)))


class StandIn:
    def __init__(self, kind, tokenizer, *faults, window=2048, pool=8192, slots=2, connector=None, key=None):
        self.kind, self.tokenizer, self.faults = kind, tokenizer, set(faults)
        self.window, self.pool, self.key = window, pool, key
        self.connector = connector  # a list that several stand-ins share, as an unsalted KV store
        self.block = BLOCK  # its metrics say BLOCK whatever this is
        self.reply = REPLY
        self.plugin = None
        self.server_info = {"version": "1.0.1"}  # SGLang's settings
        self.pinned = []
        self.requests = []
        self.active = 0
        self.hold_after = None  # tokens after which a stream waits for `go_on`
        self.go_on = asyncio.Event()
        self.keep_alive = None  # bytes that a held stream or batch sends for ever
        self.port = 0
        self._slots = [[] for _ in range(slots)]
        self._by_salt = defaultdict(list)
        self._ram = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def tenant_requests(self):
        """Verification asks for one token, and the tests for more."""
        return [body for body in self.requests if self._max_tokens(body) > 1]

    async def start(self, boot=None):
        self.boot = boot or secrets.randbelow(10**9)
        app = web.Application(middlewares=[self._guard])
        for path in ("/health", "/v1/models", "/metrics", "/server_info", "/props"):
            app.router.add_get(path, self._describe)
        app.router.add_post("/tokenize", self._tokenize)
        for path in ("/v1/completions", "/generate", "/completion"):
            app.router.add_post(path, self._generate)
        for path in ("/pooling", "/score", "/encode", "/v1/embeddings"):
            app.router.add_post(path, self._pool)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        if self._runner.server:
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    @contextmanager
    def off_the_network(self):
        """Like a host that has lost power: open connections stay silent, and new ones time out."""
        self.faults.add("frozen")
        (site,) = self._runner.sites
        site._server.close()
        address = ("127.0.0.1", self.port)
        with socket.create_server(address, backlog=0), socket.create_connection(address):  # fills the backlog
            yield

    @web.middleware
    async def _guard(self, request, handler):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized
        if "frozen" in self.faults:
            await asyncio.Event().wait()
        return await handler(request)

    async def _describe(self, request):
        caches = "cache off" not in self.faults
        match self.kind, request.path:
            case _, "/health":
                return web.Response(status=503 if "unhealthy" in self.faults else 200)
            case "vllm", "/v1/models":
                return web.json_response({"data": [{"id": "served", "max_model_len": self.window}]})
            case "vllm", "/metrics":
                labels = f'block_size="{BLOCK}",enable_prefix_caching="{caches}"'
                labels += f',num_gpu_blocks="{self.pool // BLOCK}"'
                text = f"process_start_time_seconds {self.boot}\nvllm:cache_config_info{{{labels}}} 1.0\n"
                return web.Response(text=text)
            case "sglang", "/server_info":
                sizes = {
                    "max_req_input_len": min(self.window, self.pool) - 6,
                    "max_total_num_tokens": self.pool,
                }
                info = {"model_path": "m", "random_seed": self.boot, "disable_radix_cache": not caches}
                return web.json_response(info | sizes | self.server_info)
            case "llama.cpp", "/props":
                props = {"model_path": "m", "total_slots": len(self._slots), "media_marker": str(self.boot)}
                return web.json_response({"default_generation_settings": {"n_ctx": self.window}, **props})
        raise web.HTTPNotFound

    async def _tokenize(self, request):
        body = await request.json()
        ids = self.tokenizer.encode_raw(body.get("prompt") or body["content"], frame=False).ids
        return web.json_response({"tokens": [n + ("other tokenizer" in self.faults) for n in ids]})

    @staticmethod
    def _max_tokens(body):
        return body.get("sampling_params", {}).get(
            "max_new_tokens", body.get("max_tokens", body.get("n_predict", 0))
        )

    def _look_up(self, body, ids):
        """How many tokens of the prompt are cached. It is stored for the next request."""
        if "cache off" in self.faults or "never hits" in self.faults:
            return 0
        if self.kind == "llama.cpp":
            slot = body["id_slot"] % len(self._slots)
            held = self._slots[slot]
            # llama.cpp looks in its RAM cache only when the slot is a poor match for the prompt.
            kept = common_length(ids, held)
            looks = "RAM cache" in self.faults and (kept <= len(ids) / 10 or kept < len(held) / 2)
            known = [held, *(self._ram if looks else [])]
            self._slots[slot] = ids
            self._ram.append(ids)
            reuse = body["cache_prompt"] or "never clears" in self.faults
            return max(common_length(ids, other) for other in known) if reuse else 0
        own = self._by_salt[None if "ignores salts" in self.faults else body.get("cache_salt")]
        others = [prompt for writer, prompt in self.connector or [] if writer is not self]
        known = [*own, *others, *self.pinned]
        if "second sight" in self.faults:  # a state is saved only where two prompts have met
            known = [prompt for prompt, later in pairwise(known) if prompt == later]
        cached = max((self._reusable(ids, other) for other in known), default=0)
        own.append(ids)
        if self.connector is not None:
            self.connector.append((self, ids))
        return cached

    def _reusable(self, ids, earlier):
        common = min(common_length(ids, earlier), len(ids) - 1)
        if "last block only" in self.faults:  # as vLLM keeps a sliding window, or a recurrent state
            boundary = (len(earlier) - 1) // self.block * self.block
            return boundary if common >= boundary else 0
        if "end only" in self.faults:  # a recurrent state that is saved as its request ends
            return common if common == len(earlier) else 0
        return common // self.block * self.block

    async def _generate(self, request):
        body = await request.json()
        if "vllm_xargs" in body:
            return web.json_response({"kv_transfer_params": self.plugin and {"partywall": self.plugin}})
        self.requests.append(body)
        if "wedged" in self.faults:
            await asyncio.Event().wait()
        if "500" in self.faults:
            return web.json_response({"error": {"message": "secret detail"}}, status=500)
        if "400" in self.faults:
            return web.json_response({"error": {"message": "secret detail", "param": "min_p"}}, status=400)
        prompt = body.get("prompt") or body["input_ids"]
        cached = self._look_up(body, prompt)
        if "slow misses" in self.faults and not cached:
            await asyncio.sleep(0.02)
        go_on = self.go_on  # which a test may replace as soon as it has the first token
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.active += 1
        try:
            for count, event in enumerate(self._events(body, prompt, cached)):
                if count == self.hold_after and self._max_tokens(body) > 1:
                    await self._hold(response, go_on)
                if "slow tokens" in self.faults:
                    await asyncio.sleep(0.1)
                await response.write(f"data: {json.dumps(event)}\r\n\r\n: ping\n\n".encode())
        finally:
            self.active -= 1
        return response

    async def _hold(self, response, go_on):
        while self.keep_alive:
            await response.write(self.keep_alive)
            await asyncio.sleep(0.02)
        await go_on.wait()

    def _refusal(self, body):
        """The event that follows the 200, from an engine that checks a request only then."""
        if "400 event" in self.faults:
            return {"error": {"message": "secret detail", "code": 400}}
        if self.kind != "sglang":
            return None
        sampling = body["sampling_params"]
        if not 0 < sampling["top_p"] <= 1:
            return {"error": {"message": f"top_p must be in (0, 1], got {sampling['top_p']}.", "code": 400}}
        if "compiles nothing" in self.faults and (sampling.get("json_schema") or sampling.get("regex")):
            # Its scheduler swaps the prompt for one token, and aborts.
            finish = {
                "type": "abort",
                "status_code": 400,
                "message": "Failed to compile json grammar: secret",
            }
            meta = {"prompt_tokens": 1, "completion_tokens": 0, "finish_reason": finish}
            return {"output_ids": [], "meta_info": meta}
        return None

    def _events(self, body, prompt, cached):
        if refusal := self._refusal(body):
            return [refusal]
        ids = [*self.tokenizer.encode(self.reply, frame=False).ids, EOS]
        if "padding token" in self.faults:
            ids.insert(0, self.tokenizer.size + 63)
        limit = self._max_tokens(body) - ("lowers max_tokens" in self.faults)
        finish = "abort" if "aborts" in self.faults else "stop" if len(ids) <= limit else "length"
        ids = [10**6] if "strange token" in self.faults else ids[:limit]
        read = 1 if "cuts the prompt" in self.faults else len(prompt)
        cached = None if "no counts" in self.faults else cached
        speak = {"vllm": self._as_vllm, "sglang": self._as_sglang, "llama.cpp": self._as_llama}[self.kind]
        events = list(speak(body, ids, read, cached, finish))
        if "error event" in self.faults:
            return [events[0], {"error": {"message": "secret detail"}}]
        if "late 400 event" in self.faults:
            return [events[0], {"error": {"message": "top_p secret detail", "code": 400}}]
        if "huge event" in self.faults:
            return [events[0] | {"more": "x" * 2**21}, *events[1:]]
        if "garbage" in self.faults:
            return [["secret detail"]]
        return events[:2] if "stops short" in self.faults else events

    def _as_vllm(self, body, ids, read, cached, finish):
        for count, token in enumerate(ids, 1):
            choice = {"token_ids": [token], "finish_reason": finish if count == len(ids) else None}
            choice["prompt_token_ids"] = body["prompt"][:read] if count == 1 else None
            yield {"choices": [choice]}
        details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
        yield {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": len(ids), **details}}

    def _as_sglang(self, body, ids, read, cached, finish):
        """A busy SGLang joins steps, and its default stream's lists grow while an event waits to be sent."""
        is_busy = "busy" in self.faults
        counts = [n for n in range(1, len(ids)) if n % 3 or not is_busy] + [len(ids)]
        for before, count in pairwise([0, *counts]):
            sent = ids[before:count] if "incremental" in self.faults else ids[: count + is_busy]
            meta = {"prompt_tokens": read, "completion_tokens": count, "cached_tokens": cached}
            meta["finish_reason"] = {"type": finish} if count == len(ids) else None
            if body["return_logprob"]:
                meta["output_token_logprobs"] = [[-1 / token, token, None] for token in sent]
                if "other logprobs" in self.faults:
                    meta["output_token_logprobs"].reverse()
                meta["output_top_logprobs"] = [[[-1 / token, token, None]] for token in sent]
            if body["logprob_start_len"] == 0:
                first, *rest = body["input_ids"]
                meta["input_token_logprobs"] = [[None, first, None], *([-1.0, n, None] for n in rest)]
            yield {"output_ids": sent, "meta_info": meta}

    def _as_llama(self, body, ids, read, cached, finish):
        counts = {"tokens_evaluated": read, "timings": {"cache_n": cached}}
        for count, token in enumerate(ids, 1):
            yield {"stop": False, "tokens": [token], "tokens_predicted": count, **counts}
        kind = {"stop": "eos", "length": "limit"}.get(finish, "none")
        yield {
            "stop": True,
            "stop_type": kind,
            "id_slot": body["id_slot"],
            "tokens_predicted": len(ids),
            **counts,
        }

    async def _pool(self, request):
        body = await request.json()
        self.requests.append(body)
        if "text_1" in body:
            raise web.HTTPNotImplemented
        if self.keep_alive:
            response = web.StreamResponse()
            await response.prepare(request)
            await self._hold(response, self.go_on)
        inputs = body.get("input") or body["input_ids"]
        if "pooling cache" in self.faults:
            known, self._ram = self._ram, [*self._ram, inputs[0]]
            if max((common_length(inputs[0], other) for other in known), default=0) < BLOCK:
                await asyncio.sleep(0.02)
        vectors = [[float(sum(ids)), float(len(ids))] for ids in inputs]
        if "null vector" in self.faults:
            vectors[0][0] = None
        if "zero vector" in self.faults:
            vectors[0] = [0.0, 0.0]
        if "huge event" in self.faults:
            vectors = [vector * 2**18 for vector in vectors]
        if "drops a result" in self.faults:
            vectors.pop()
        counts = [1 if "cuts the prompt" in self.faults else len(ids) for ids in inputs]
        if self.kind == "sglang":
            rows = zip(vectors, counts, strict=False)
            return web.json_response([{"embedding": v, "meta_info": {"prompt_tokens": n}} for v, n in rows])
        name = "data" if self.kind == "vllm" else "embedding"
        data = [{"index": index, name: vector} for index, vector in enumerate(vectors)]
        return web.json_response({"data": data, "usage": {"prompt_tokens": sum(counts)}})
