"""Limits, usage, alerts, metrics and logs, as requests over HTTP move them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import pytest

from tests.support.operated import at_once, last_event
from tests.support.protocols import MESSAGES, RESPONSES, answer_of, hello
from tests.support.server import wait_for


def test_twelve_at_once_against_five_a_minute(server):
    server.keys["five"] = server.cli("tenant", "add", "five", "--rpm", "5").stdout.strip()
    assert server.ask("five", prompt=[1] * 5000).status_code == 400
    replies = at_once([partial(server.ask, "five", model="chat")] * 12)
    assert sorted(reply.status_code for reply in replies) == [200] * 5 + [429] * 7
    for reply in replies:
        assert reply.headers["x-ratelimit-limit-requests"] == "5"
        if reply.status_code == 429:
            assert reply.headers["x-ratelimit-remaining-requests"] == "0"
            assert 1 <= int(reply.headers["retry-after"]) <= 60
    assert server.ask("acme").status_code == 200
    assert len(server.usage("five", 5)) == 5
    assert server.metric("request_refused_total", tenant="five", code="rate_limit_exceeded") == 7


def test_other_routes_are_limited_and_recorded_once_each(server):
    server.add("counter", rpm=4)
    calls = {
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [9]},
        "/v1/embeddings": {"input": ["oak", "red kite"], "padding": "max_length"},
        "/v1/rerank": {"query": "oak", "documents": ["elm", "ash"]},
    }
    replies = [server.post(path, {"model": "embed", **calls[path]}, "counter") for path in [*calls, *calls]]
    assert [reply.status_code for reply in replies] == [200] * 4 + [429] * 4
    recorded = {record["request_id"]: record["prompt_tokens"] for record in server.usage("counter", 4)}
    assert [recorded[reply.headers["x-request-id"]] for reply in replies[:4]] == [0, 0, 7, 9]


def test_tokens_are_reserved_and_then_settled(server):
    server.add("thrifty", tpm=1000)
    reply = server.ask("thrifty", max_tokens=900)
    used = reply.json()["usage"]["total_tokens"]
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) == 1000 - used > 900
    assert server.ask("thrifty", max_tokens=900).status_code == 200
    never = server.ask("thrifty", max_tokens=600, n=2)
    assert (never.status_code, never.headers["x-should-retry"]) == (429, "false")


def test_a_burst_waits_its_turn_and_the_overflow_costs_nothing(server, relay):
    server.add("bursty", concurrency=1, rpm=10)
    relay.hold()
    running = server.stream("bursty")
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(server.ask, "bursty") for _ in range(2)]
        wait_for(lambda: server.metric("num_requests_queued", tenant="bursty") == 2)
        assert server.ask("bursty").json()["error"]["code"] == "queue_full"
        assert relay.engine.active == 1
        assert server.ask("acme", max_tokens=1).status_code == 200
        relay.release()
        assert last_event(running) == "[DONE]"
        assert [reply.result().status_code for reply in waiting] == [200, 200]
    assert server.ask("bursty").headers["x-ratelimit-remaining-requests"] == "6"


def test_each_outcome_is_recorded_as_the_client_saw_it(server, relay):
    server.add("billed", concurrency=1)
    prompt = list(range(1000, 1040))
    replies = [server.ask("billed", model="chat", prompt=prompt, n=2, ignore_eos=True) for _ in range(2)]
    relay.hold()
    stream = server.stream("billed", prompt=prompt)
    body = json.dumps({"model": "relay", "prompt": prompt})
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as impatient:
        impatient.request("POST", "/v1/completions", body, server.auth("billed"))
        wait_for(lambda: server.metric("num_requests_queued", tenant="billed"))
    server.usage("billed", 3)
    stream.close()
    server.usage("billed", 4)
    relay.release()
    relay.engine.faults.add("stops short")
    assert server.ask("billed", prompt=prompt).status_code == 502

    records = server.usage("billed", 5)
    assert [(r["model"], r["prompt_tokens"], r["output_tokens"], r["outcome"]) for r in records] == [
        ("chat", 40, 8, "completed"),
        ("chat", 40, 8, "completed"),
        ("relay", 0, 0, "aborted"),  # it never left the queue
        ("relay", 40, 1, "aborted"),
        ("relay", 40, 2, "failed"),
    ]
    for record, reply in zip(records, replies, strict=False):
        assert record["request_id"] == reply.headers["x-request-id"]
        assert record["cached_tokens"] == reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    expected = {"prompt_tokens": 80, "prefix_cache_hits": 32, "generation_tokens": 16, "request_success": 2}
    assert {
        name: server.metric(f"{name}_total", tenant="billed", model_name="chat") for name in expected
    } == expected
    assert server.metric("time_to_first_token_seconds_count", model_name="chat") >= 2
    assert wait_for(lambda: server.store.keys("billed")[0].last_used_at)


def test_probing_shows_in_the_log_the_metrics_and_the_command(server):
    server.add("prober")
    prompts = [[*range(500, 600), 2000 + guess] for guess in range(60)]
    replies = [server.ask("prober", prompt=prompt, max_tokens=1, user="mallory") for prompt in prompts]
    assert replies[0].is_success
    assert replies[-1].json()["error"]["code"] == "probe_throttled"
    assert server.metric("alerts_total", tenant="prober", model_name="relay") == 1
    (alert,) = wait_for(lambda: json.loads(server.cli("alerts", "--json", "--tenant", "prober").stdout))
    assert (alert["user"], alert["evidence"]["prompt_tokens"]) == ("mallory", 101)
    assert wait_for(
        lambda: [line for line in server.logged("alert") if line["evidence"] == alert["evidence"]]
    )


def test_nothing_that_a_client_sends_is_logged_or_stored(server):
    server.add("discreet")
    secret = "xyzzy-plugh"
    server.ask("discreet", prompt=secret, cache_salt=secret, user=secret, headers={"x-request-id": secret})
    server.ask("discreet", model=secret)
    server.ask("discreet", **{secret: 1})
    server.post(f"/{secret}?key={secret}", {}, "discreet")
    server.ask("discreet", headers={"Authorization": f"Bearer {secret}"})
    last = server.ask("discreet").headers["x-request-id"]
    (line,) = wait_for(lambda: [line for line in server.logged("request") if line["request_id"] == last])
    assert {
        "status": 200,
        "tenant": "discreet",
        "model": "relay",
        "outcome": "completed",
    }.items() <= line.items()
    server.usage("discreet", 2)
    # Another process reads them, since closing a file here would drop this one's SQLite locks.
    stored = subprocess.run(["cat", *server.data_dir.iterdir()], capture_output=True).stdout.decode("latin-1")
    everything = stored + server.output + server.admin.get("/metrics").text + server.admin.get("/").text
    assert secret not in everything
    assert server.keys["discreet"] not in everything


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_the_other_chat_protocols_pass_the_same_gate(server, path):
    tenant = f"speaks-{path.rpartition('/')[2]}"
    server.add(tenant, rpm=2, models=["relay"])
    counting = path + ("/input_tokens" if path == RESPONSES else "/count_tokens")
    answer = answer_of(server.post(path, hello(path, 4), tenant))
    assert server.post(counting, hello(path), tenant).json()["input_tokens"] == answer.prompt_tokens
    assert server.post(path, hello(path, model="chat"), tenant).status_code == 404
    assert server.post(path, hello(path, stream=True), tenant).status_code == 429
    record = server.usage(tenant, 2)[0]
    assert (record["prompt_tokens"], record["output_tokens"]) == (answer.prompt_tokens, 4)
