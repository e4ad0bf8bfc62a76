"""Budgets and prices, on real gateways."""

import json
from collections import Counter
from functools import partial

import anthropic
import httpx
import openai
import pytest

from tests.support.operated import Operated, at_once
from tests.support.provider import KEY, Answer, Failing, Provider
from tests.support.server import wait_for

ONE_FOR_FOUR_TOKENS = {"input": 0, "output": 250_000}


def budget(server, tenant):
    found = server.http.get("/v1/usage", headers=server.auth(tenant)).json()["budget"]
    return found["spent"], found["reserved"]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_twelve_at_once_get_five_across_gateways_a_kill_and_a_restart(tmp_path, relay, request, database):
    def twelve(tenant, *gateways):
        for gateway in gateways:
            gateway.keys = first.keys
        replies = at_once([partial(gateways[n % len(gateways)].ask, tenant) for n in range(12)])
        return Counter(reply.status_code for reply in replies)

    config = {"models": [relay.model | {"price": ONE_FOR_FOUR_TOKENS}], "data_dir": str(tmp_path / "data")}
    if database == "postgresql":
        config["database_url"] = request.getfixturevalue("postgresql").new_database()
    with Operated(tmp_path, config) as first, Operated(tmp_path / "second", config) as second:
        for tenant in ("raced", "killed", "later"):
            first.keys[tenant] = first.store.add_tenant(tenant, budget=5)
        assert twelve("raced", first, second) == {200: 5, 429: 7}
        assert first.ask("killed").is_success
        relay.hold()
        running = [first.stream("killed") for _ in range(2)]
        first.process.kill()
        relay.release()
        for stream in running:
            stream.close()
        with Operated(tmp_path, config) as restarted:
            assert twelve("raced", restarted, second) == {429: 12}
            assert budget(restarted, "killed") == ("1", "2")
            assert twelve("killed", restarted, second) == {200: 2, 429: 10}
            assert twelve("later", restarted, second) == {200: 5, 429: 7}


def test_the_official_clients_do_not_retry_the_refusal(server):
    server.add("broke", budget=0)
    asking = {"model": "chat", "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(openai.RateLimitError) as refused:
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.keys["broke"]).chat.completions.create(
            **asking
        )
    assert refused.value.code == "insufficient_quota"
    with pytest.raises(anthropic.RateLimitError, match="budget for this month is used up"):
        anthropic.Anthropic(base_url=server.url, api_key=server.keys["broke"]).messages.create(**asking)
    assert server.metric("request_refused_total", tenant="broke") == 2
    assert server.post("/tokenize", {"model": "chat", "prompt": "Free"}, "broke").is_success


def test_a_reservation_covers_every_choice_and_the_dearest_rate(server):
    # `chat` has 2,000 for input, 500 for cached, 3,000 for written and 10,000 for output tokens.
    server.add("exact", budget="0.239999999")
    ask = partial(server.ask, "exact", model="chat", prompt=list(range(300, 340)), n=3, ignore_eos=True)
    assert "may cost more than is left" in ask().text
    server.admin.patch("/admin/tenants/exact", json={"budget": 0.24})
    assert ask().is_success
    assert budget(server, "exact") == ("0.2", "0")
    server.admin.patch("/admin/tenants/exact", json={"budget": "1"})
    assert ask().json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 32

    own = server.http.get("/v1/usage?by=day", headers=server.auth("exact")).json()
    assert (own["total"]["cost"], own["total"]["saved"], own["budget"]["remaining"]) == (
        "0.352",
        "0.048",
        "0.648",
    )
    assert own["data"] == server.admin.get("/admin/usage?by=day&tenant=exact").json()["data"]
    assert server.admin.get("/admin/budgets?tenant=exact").json()["data"] == [
        {"tenant": "exact", **own["budget"]}
    ]
    assert (
        server.metric("cost_total", tenant="exact") == server.metric("budget_used", tenant="exact") == 0.352
    )


def test_a_model_with_no_price_is_refused_only_with_a_budget(server):
    made = server.admin.post(
        "/admin/tenants", json={"name": "capped", "budget": 100, "models": ["relay", "cht"]}
    )
    unknown, unpriced = made.json()["warnings"]
    assert ("no model is named cht" in unknown, unpriced.endswith("no price: relay")) == (True, True)
    server.keys["capped"] = made.json()["key"]
    refused = server.ask("capped")
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "model_not_priced")
    server.admin.patch("/admin/tenants/capped", json={"budget": None})
    assert server.ask("capped").is_success
    own = server.http.get("/v1/usage", headers=server.auth("capped")).json()
    assert (own["total"]["cost"], own["total"]["unpriced"], own["budget"]) == (None, 1, None)


@pytest.mark.parametrize(
    "query", ["tenant=globex", "since=7d", "since=2020-01", "by=request", "until=9999-12"]
)
def test_a_tenant_reads_only_its_own_usage_and_only_cheaply(server, query):
    reply = server.http.get(f"/v1/usage?{query}", headers=server.auth())
    assert reply.status_code == 400


def test_where_a_provider_has_not_counted_the_reservation_stands(tmp_path, monkeypatch):
    def hosted(**fields):
        return {
            "model": "hosted",
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 400,
            **fields,
        }

    monkeypatch.setenv("PROVIDER_KEY", KEY)
    with Provider().running() as provider:
        at = {"api": "openai", "url": provider.url, "model": "plain", "api_key_env": "PROVIDER_KEY"}
        at["concurrency"] = 1
        model = {
            "name": "hosted",
            "max_model_len": 8000,
            "provider": at,
            "price": {"input": 0, "output": 2500},
        }
        with Operated(tmp_path, {"models": [model]}) as server:
            server.add("initech", budget=100)
            ask = partial(server.post, "/v1/chat/completions", tenant="initech")
            provider.answer(Answer("one two"), Failing(400), *[Failing(500)] * 3)
            assert [ask(hosted()).status_code for _ in range(3)] == [200, 400, 502]
            assert budget(server, "initech") == ("0.0175", "0")  # the stand-in always counts 7 output tokens

            provider.answer(Answer("one two three", cut_after=3), Answer("one two three", hold_after=3))
            assert ask(hosted()).status_code == 502
            headers, body = server.auth("initech"), json.dumps(hosted(stream=True))
            with server.http.stream("POST", "/v1/chat/completions", content=body, headers=headers):
                pass
            server.usage("initech", 5)
            wait_for(lambda: server.metric("budget_used", tenant="initech") == 2.0175)

            server.add("waiting", budget=100)
            provider.answer(Answer("one two three", hold_after=3))
            with server.http.stream("POST", "/v1/chat/completions", content=body, headers=headers):
                with pytest.raises(httpx.ReadTimeout):  # it leaves before it has the one seat
                    server.http.post(
                        "/v1/chat/completions", content=body, headers=server.auth("waiting"), timeout=0.5
                    )
                (record,) = server.usage("waiting", 1)
            assert (record["prompt_tokens"], budget(server, "waiting")) == (0, ("0", "0"))
            assert "Verified 20" in server.admin.get("/console/models").text
