"""Run with `pytest -m soak -s tests/system/soak`. SOAK_SECONDS sets how long it lasts."""

import os
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from random import Random
from statistics import median

import httpx
import psutil
import pytest

from tests.support.operated import Operated, at_once
from tests.support.server import CHAT_MODEL, wait_for
from tests.system.soak.traffic import SYSTEM, bad_request, good_request

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
TENANTS = [f"tenant-{n}" for n in range(50)]
CLIENTS = 4
SAMPLES = 120
POOL_TOKENS = 8192
POOL_BYTES = POOL_TOKENS * 24_000
MODELS = [
    {
        "name": "chat",
        "source": CHAT_MODEL,
        "max_model_len": 512,
        "kv_cache_tokens": POOL_TOKENS,
        "shared_prefixes": [{"text": SYSTEM, "role": "system"}],
    },
    {"name": "embed", "source": "sentence-transformers/all-MiniLM-L6-v2"},
    {"name": "rerank", "source": "cross-encoder/ms-marco-MiniLM-L6-v2"},
]

pytestmark = [pytest.mark.soak, pytest.mark.timeout(SECONDS + 900)]


class Client:
    def __init__(self, server, seed):
        self.server, self.random = server, Random(seed)
        self.outcomes = Counter()
        self.replies = []

    def run(self, until):
        acts = {self.ask: 12, self.stream: 2, self.look: 1, self.err: 4, self.hang_up: 1, self.give_up: 1}
        with httpx.Client(base_url=self.server.url, timeout=300) as self.http:
            while time.monotonic() < until:
                tenant = self.random.choice(TENANTS)
                self.http.headers.update(self.server.auth(tenant))
                (act,) = self.random.choices(list(acts), list(acts.values()))
                self.outcomes[act.__name__, act(tenant)] += 1

    def ask(self, tenant):
        path, body = good_request(self.random)
        response = self.http.post(path, json=body)
        self.replies.append((tenant, path, body, result(response)))
        return response.status_code

    def stream(self, _):
        response = self.http.post("/v1/completions", json=self._completion(8, stream=True))
        return response.status_code if response.text.endswith("data: [DONE]\n\n") else "unfinished"

    def look(self, _):
        return self.http.get(self.random.choice(["/v1/models", "/health", "/readyz"])).status_code

    def err(self, _):
        return self.http.post(**bad_request(self.random)).status_code

    def hang_up(self, _):
        with self.http.stream("POST", "/v1/completions", json=self._completion(400, stream=True)) as response:
            next(response.iter_lines())
            return response.status_code

    def give_up(self, _):
        patience = httpx.Timeout(300, read=self.random.uniform(0.001, 0.2))
        with suppress(httpx.ReadTimeout):
            return self.http.post("/v1/completions", json=self._completion(400), timeout=patience).status_code
        return "left"

    def _completion(self, count, **fields):
        prompt = self.random.sample(range(100, 40_000), self.random.randint(1, 60))
        return {"model": "chat", "prompt": prompt, "max_tokens": count, "ignore_eos": True, **fields}


def result(response):
    """A reply without its ids, its time and its count of cached tokens."""

    def stable(members):
        return {name: value for name, value in members if name not in ("id", "created", "cached_tokens")}

    return hash(str(response.json(object_pairs_hook=stable)))


def watch_memory(process, until):
    sizes = []
    while time.monotonic() < until:
        sizes.append(process.memory_info().rss)
        time.sleep(0.5)
    return sizes


def test_fifty_tenants_leave_the_server_as_they_found_it(tmp_path):
    with Operated(tmp_path, {"models": MODELS, "threads": 1}) as server:
        for tenant in TENANTS:
            server.add(tenant)
        process, until = psutil.Process(server.process.pid), time.monotonic() + SECONDS
        clients = [Client(server, seed) for seed in range(CLIENTS)]
        sizes, *_ = at_once(
            [partial(watch_memory, process, until), *(partial(client.run, until) for client in clients)]
        )
        outcomes = sum((client.outcomes for client in clients), Counter())
        fifth = len(sizes) // 5
        memory = [median(sizes[n * fifth : (n + 1) * fifth]) for n in range(5)]
        print(f"\n{outcomes.total()} requests: {dict(outcomes)}")
        print(f"MB resident in each fifth: {[round(size / 1e6) for size in memory]}")

        assert {outcome for outcome in outcomes if outcome[0] != "err"} <= {
            *((act, 200) for act in ("ask", "stream", "look", "hang_up", "give_up")),
            ("give_up", "left"),
        }
        assert {status for act, status in outcomes if act == "err"} <= {400, 401, 404}
        wait_for(lambda: not server.metric("num_requests_running") + server.metric("num_requests_waiting"))
        assert server.metric("kv_cache_in_use_tokens") == 0
        assert server.metric("prefix_cache_hits_total") > 0
        assert server.metric("request_failed_total") == 0
        assert '"level":"error"' not in server.output

        replies = [reply for client in clients for reply in client.replies]
        samples = Random(0).sample(replies, min(SAMPLES, len(replies)))
        for index, (tenant, path, body, busy) in enumerate(samples):
            alone = server.post(path, {**body, "cache_salt": f"cold-{index}"}, tenant)
            assert result(alone) == busy, (path, body)
        print(f"{len(samples)} sampled replies equal their solo results")

        # The pool's pages are touched as they are first used, which a short run is still doing.
        assert memory[-1] - memory[2] < (0.02 * memory[2] if SECONDS >= 600 else POOL_BYTES)
