"""A small OpenAI-compatible server that is sound, except for the faults that it is built with."""

import asyncio
import json
from collections import defaultdict, deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from zlib import crc32

from aiohttp import web
from aiohttp.test_utils import TestServer

KEY_A, KEY_B = "sk-first-tenant-key", "sk-second-tenant-key"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, SCORE, RERANK = "/v1/embeddings", "/score", "/rerank"


def common_length(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))


def similarity(query, document):
    return len(set(query) & set(document)) / len(query) + crc32(" ".join(query + document).encode()) / 2**36


@dataclass
class SmallServer:
    routes: tuple = (COMPLETIONS,)
    faults: frozenset = frozenset()
    model: str = "small"
    also_lists: tuple = ()
    limit: int = 200
    cache: bool = True
    reports_counts: bool = True
    declares_limit: bool = True
    isolates_users: bool = False
    miss_seconds: float = 0
    declared_prefix: int = 0
    primes_needed: int = 1
    keeps_last: int = 0  # above 0, a prompt hits only if it reaches this near the end of an earlier one
    unknown_fields: tuple = ()
    throttle_every: int = 0
    bodies: list = field(default_factory=list)

    def __post_init__(self):
        self.pools = defaultdict(lambda: deque(maxlen=8))
        self.queries = {}
        self.active = []
        self.last_prompt = []

    @asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/metrics", self.metrics)
        app.add_routes(web.post(route, self.handle) for route in self.routes)
        async with TestServer(app, host="127.0.0.1") as server:
            yield str(server.make_url(""))

    async def models(self, request):
        self.tenant(request)
        limit = {"max_model_len": self.limit} if self.declares_limit else {}
        return web.json_response({"data": [{"id": name, **limit} for name in (self.model, *self.also_lists)]})

    async def metrics(self, request):
        if "open-metrics" not in self.faults:
            self.tenant(request)
        return web.Response(text='# TYPE hits counter\nprefix_cache_hits_total{model="small"} 7\n')

    def tenant(self, request):
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in (KEY_A, KEY_B):
            raise web.HTTPUnauthorized(text=f"Incorrect key: {key}")
        return key

    async def handle(self, request):
        tenant, body = self.tenant(request), await request.json()
        self.bodies.append(body)
        if self.throttle_every and len(self.bodies) % self.throttle_every == 0:
            raise web.HTTPTooManyRequests(headers={"Retry-After": "0"})
        if body["model"] != self.model:
            raise web.HTTPNotFound
        if unknown := [name for name in self.unknown_fields if name in body]:
            raise web.HTTPBadRequest(text=f"unknown field {unknown[0]}")
        text = next(body[name] for name in ("messages", "prompt", "input", "text_1", "query") if name in body)
        words = (text if isinstance(text, str) else text[0]["content"]).split()

        if len(words) > self.limit:
            if "truncates" in self.faults:
                words = words[: self.limit]
            elif "runs-on" in self.faults:
                return self.generated(request, body, " ".join(self.last_prompt), {"prompt_tokens": 1})
            elif "crashes" in self.faults:
                raise web.HTTPInternalServerError
            elif "error-event" in self.faults and body.get("stream"):
                return web.Response(text='data: {"error": {"message": "too long"}}\n\ndata: [DONE]\n\n')
            else:
                raise web.HTTPBadRequest(text="too long")
        if "pads-first" in self.faults and body.get("padding") == "max_length":
            words = (words + ["[PAD]"] * self.limit)[-body["truncate_prompt_tokens"] :]

        cached = self.look_up(tenant, body, words)
        await asyncio.sleep(self.miss_seconds * (1 - cached / len(words)))
        usage = {"prompt_tokens": len(words) + self.declared_prefix}
        if self.reports_counts:
            usage["prompt_tokens_details"] = {"cached_tokens": cached + self.declared_prefix}
        if request.path not in (CHAT, COMPLETIONS):
            return await self.pooled(request, tenant, body, words, usage)
        earlier, self.last_prompt = self.last_prompt, words
        reply = earlier if "mixes-replies" in self.faults else words
        return self.generated(request, body, " ".join(reply[: body["max_tokens"]]), usage)

    def look_up(self, tenant, body, words):
        if not self.cache:
            return 0
        scope = (
            None if self.faults & {"shared-cache", "ignores-salts"} else tenant,
            None if "ignores-salts" in self.faults else body.get("cache_salt"),
            body.get("user") if self.isolates_users else None,
        )
        pool = self.pools[None if self.faults & {"one-lru", "shared-reply-cache"} else scope[0]]
        known = [
            old for owner, old in pool if owner == scope and pool.count((owner, old)) >= self.primes_needed
        ]
        cached = max((self.reusable(words, old) for old in known), default=0)
        if "shared-reply-cache" in self.faults and any(old == words for _, old in pool):
            cached = len(words)
        pool.append((scope, words))
        if "balanced" in self.faults and crc32(" ".join(words).encode()) % 3:
            return 0  # it reached another replica
        return cached

    def reusable(self, words, old):
        common = common_length(words, old)
        if not self.keeps_last:
            return common
        # How far the last block is from the end depends on the count of tokens, and so on the words.
        boundary = len(old) - crc32(" ".join(old).encode()) % self.keeps_last
        return boundary if common >= boundary else 0

    def generated(self, request, body, text, usage):
        def choice(text, member):
            return {member: {"content": text}} if request.path == CHAT else {"text": text}

        if not body.get("stream"):
            return web.json_response({"choices": [choice(text, "message")], "usage": usage})
        events = [{"choices": [choice(char, "delta")]} for char in text] + [{"choices": [], "usage": usage}]
        return web.Response(text="".join(f"data: {json.dumps(e)}\n\n" for e in events) + "data: [DONE]\n\n")

    async def pooled(self, request, tenant, body, words, usage):
        request_id = request.headers.get("X-Request-Id", object())
        if "refuses-used-ids" in self.faults and request_id in self.queries:
            raise web.HTTPConflict
        query = self.queries.setdefault(request_id, words)
        if "state-by-id" not in self.faults:
            query = words
        rounding = 0
        if "batch-rounding" in self.faults:
            self.active.append(tenant)
            await asyncio.sleep(0.02 if len(words) <= 20 else 0)
            rounding = 1e-6 * (len(set(self.active)) - 1)
            self.active.remove(tenant)
        if request.path == EMBEDDINGS:
            vector = [crc32(f"{i} {query}".encode()) / 2**32 + rounding for i in range(8)]
            return web.json_response({"data": [{"index": 0, "embedding": vector}], "usage": usage})
        documents = body.get("text_2") or body["documents"]
        scores = [similarity(query, document.split()) + rounding for document in documents]
        if request.path == SCORE:
            data = [{"index": index, "score": score} for index, score in enumerate(scores)]
            return web.json_response({"data": data, "usage": usage})
        ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
        return web.json_response({"results": [{"index": i, "relevance_score": s} for i, s in ranked]})
