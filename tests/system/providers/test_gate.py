"""A provider's model has the same limits, queue, usage and erasure as any other."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.provider import Answer, Failing
from tests.support.server import wait_for
from tests.system.providers.shapes import CHAT, DECLARED, HELLO, chat


def records(server, tenant, count):
    def written():
        rows = json.loads(
            server.cli("usage", "--tenant", tenant, "--by", "request", "--format", "json").stdout
        )
        return len(rows) == count and rows

    names = ("prompt_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "outcome")
    return [tuple(row[name] for name in names) for row in wait_for(written)]


def test_usage_is_the_providers_count_or_else_the_estimate(server, provider, tenant):
    name = tenant()
    provider.answer(Answer("ok"), Answer("X" * 300, hold_after=41))
    chat(server, "anthropic", [{"role": "system", "content": DECLARED}, *HELLO], name)
    body = {"model": "openai", "messages": [{"role": "user", "content": "a" * 400}], "stream": True}
    with server.http.stream("POST", CHAT, json=body, headers=server.auth(name)) as response:
        lines = (line for line in response.iter_lines() if "XXX" in line)
        for _ in range(40):
            next(lines)
    wait_for(lambda: not provider.open_streams)  # hanging up reaches the provider
    counted, (prompt, *_, output, outcome) = records(server, name, 2)
    assert counted == (130, 128, 2, 7, "completed")
    assert (prompt, output, outcome) == (108, 30, "aborted")
    (total,) = [
        row
        for row in json.loads(server.cli("usage", "--tenant", name, "--format", "json").stdout)
        if row["model"] == "anthropic"
    ]
    assert total["cache_write_tokens"] == 2


def test_tokens_are_reserved_by_the_estimate_and_settled_by_the_count(server, provider, tenant):
    name = tenant("--tpm", "1000")
    long_word = [{"role": "user", "content": "a" * 2000}]
    assert chat(server, "openai", long_word, name, max_tokens=500).status_code == 429
    assert not provider.requests
    response = chat(server, "openai", long_word, name, max_tokens=400)
    assert (
        int(response.headers["x-ratelimit-remaining-tokens"])
        == 1000 - response.json()["usage"]["total_tokens"]
    )


def test_a_request_that_the_provider_refuses_still_counts(server, provider, tenant):
    """Or a tenant could use up the account's own limit for nothing."""
    name = tenant("--rpm", "2")
    provider.answer(*[Failing(400)] * 3)
    assert [chat(server, "openai", tenant=name).status_code for _ in range(3)] == [400, 400, 429]


def test_a_reply_that_is_no_good_is_billed_as_the_provider_counted(server, provider, tenant):
    name = tenant()
    provider.answer(Answer("", prompt_tokens=5000))
    assert chat(server, "openai", tenant=name, response_format={"type": "json_object"}).status_code == 502
    assert records(server, name, 1) == [(5000, 0, 0, 7, "failed")]


def test_a_tenant_that_floods_does_not_go_first(server, provider):
    admin = {"Authorization": f"Bearer {server.cli('key', 'add', '--admin').stdout.strip()}"}
    metrics = server.output.partition("Admin on ")[2].split()[0] + "/metrics"

    def send(tenant, waiting):
        sent = pool.submit(chat, server, "queued", [{"role": "user", "content": tenant}], tenant)
        gauge = f'num_requests_waiting{{model_name="queued"}} {waiting}.0'
        wait_for(lambda: provider.requests and gauge in server.http.get(metrics, headers=admin).text)
        return sent

    provider.answer(Answer("ok", hold_after=0))
    with ThreadPoolExecutor(6) as pool:
        sent = [send(tenant, waiting) for waiting, tenant in enumerate(["acme"] * 5 + ["globex"])]
        provider.go_on.set()
    assert {each.result().status_code for each in sent} == {200}
    assert [body["messages"][-1]["content"] for body in provider.requests].index("globex") == 2


def test_erasure_ends_a_stream_and_says_what_it_cannot_reach(server, provider, tenant):
    name = tenant()
    provider.answer(Answer("Good fences make good neighbours", hold_after=5))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(chat, server, "openai", HELLO, name)
        wait_for(lambda: provider.open_streams)
        receipt = server.cli("tenant", "erase", name, "--yes").stdout
    assert running.result().status_code in (401, 403)
    wait_for(lambda: not provider.open_streams)
    assert "model openai: its cached pages, which the upstream holds" in " ".join(receipt.split())


def test_the_probe_monitor_sees_a_providers_prompts(server, provider, tenant):
    name = tenant()
    for guess in range(60):
        chat(
            server,
            "openai",
            [{"role": "user", "content": f"{DECLARED} The code is {guess}"}],
            name,
            max_tokens=1,
        )
    assert any('"alert"' in line and f'"{name}"' in line for line in server.output.splitlines())
