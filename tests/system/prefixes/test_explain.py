import json
import secrets

import pytest

from tests.support.commands import command
from tests.support.families import TIME, WEATHER
from tests.system.prefixes.calls import DATED, IN_FILE, stored_bytes, text

HI = {"role": "user", "content": "Hi"}
AS_DECLARED = json.loads(json.dumps([WEATHER, TIME], sort_keys=True))  # the config file has sorted keys
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


def chat(system, model="declared", **fields):
    return {
        "model": model,
        "messages": [{"role": "system", "content": system}, HI],
        "max_tokens": 1,
        **fields,
    }


def ask(server, body, tenant="acme"):
    return server.admin.post("/admin/prefixes/explain", json={"tenant": tenant, "request": body})


def explain(server, body, index, tenant="acme"):
    found = ask(server, body, tenant).raise_for_status().json()
    return next(each for each in found["prefixes"] if each["name"] == f"shared_prefixes[{index}]")


def run(server, folder, body, *flags):
    (folder / "request.json").write_text(json.dumps(body))
    return command(
        "prefix",
        "explain",
        folder / "request.json",
        "--tenant",
        "acme",
        "--data-dir",
        server.data_dir,
        *flags,
    )


@pytest.mark.parametrize("model", ["declared", "hosted"])
@pytest.mark.parametrize(
    ("system", "tools", "index", "tenant", "cause"),
    [
        (DATED, [], 0, "acme", None),
        (DATED.replace("05-01", "05-02"), [], 0, "acme", "date"),
        (DATED.replace("\n", "\r\n"), [], 0, "acme", "white_space"),
        (DATED.replace("walls", "roofs"), [], 0, "acme", "other_text"),
        (DATED, [TIME], 0, "acme", {"declared": "tools", "hosted": None}),
        (IN_FILE, AS_DECLARED, 1, "acme", None),
        (IN_FILE, [WEATHER, TIME], 1, "acme", {"declared": "tool_order", "hosted": None}),
        (IN_FILE, AS_DECLARED[::-1], 1, "acme", "tool_order"),
        (IN_FILE, [WEATHER], 1, "acme", "tools"),
        (IN_FILE, AS_DECLARED, 1, "globex", "audience"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_cause_is_named(server, model, system, tools, index, tenant, cause):
    found = explain(server, chat(system, model, tools=tools), index, tenant)
    # The stand-in provider caches nothing as short as these.
    expected = (cause[model] if isinstance(cause, dict) else cause) or (
        "backend" if model == "hosted" else None
    )
    assert found["cause"] == expected


def test_raw_prompts_that_are_short_or_divided_otherwise(server):
    assert explain(server, {"model": "declared", "prompt": "Short. And more"}, 2)["cause"] == "short"
    assert explain(server, chat(DATED + "ly", "hosted"), 0)["cause"] == "boundary"
    scored = {"model": "m", "prompt": IN_FILE, "echo": True, "logprobs": 1}
    assert explain(server, scored, 0)["cause"] == "prompt_logprobs"
    cut = {"model": "m", "prompt": IN_FILE, "truncate_prompt_tokens": len(IN_FILE) - 4}
    assert "truncated by 4 tokens" in ask(server, cut).json()["warnings"][0]


def test_a_prefix_for_another_role_is_named(server):
    assert explain(server, chat(IN_FILE, "m"), 0)["cause"] == "role"
    assert explain(server, {"model": "declared", "prompt": DATED}, 0)["cause"] == "role"
    for model in ("declared", "hosted"):
        as_user = {"model": model, "messages": [{"role": "user", "content": DATED}]}
        assert explain(server, as_user, 0)["cause"] == "role"
        assert explain(server, chat("Other words.", model), 0)["cause"] == "other_text"


def test_the_page_of_a_prompts_last_token_is_not_counted(server):
    body = {"model": "m", "prompt": IN_FILE[:48], "cache_salt": secrets.token_hex()}
    real = server.ask("acme", **body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert ask(server, body).json()["shared_tokens"] == real == 32


def test_a_difference_after_the_last_whole_page_is_said_to_cost_nothing(server):
    late, early = ({"model": "m", "prompt": IN_FILE[:size] + "#"} for size in (48, 47))
    assert "costs nothing" in explain(server, late, 0)["reason"]
    assert "costs nothing" not in explain(server, early, 0)["reason"]


def test_a_model_that_the_tenant_may_not_use_is_named(server):
    server.add("confined", models=["m"])
    assert "confined may not use the model declared" in ask(server, chat(DATED), "confined").text
    server.admin.post("/admin/tenants/confined/erase")


@pytest.mark.parametrize("system", [DATED, DATED.replace("05-01", "06-01")], ids=["same", "dated"])
@pytest.mark.parametrize("api", PATHS)
def test_what_it_says_is_shared_is_what_a_real_request_gets(server, tmp_path, api, system):
    body = {
        "chat": chat(system),
        "messages": {"model": "declared", "system": system, "messages": [HI], "max_tokens": 1},
        "responses": {"model": "declared", "instructions": system, "input": "Hi", "max_output_tokens": 16},
    }[api] | {"cache_salt": secrets.token_hex()}
    usage = server.post(PATHS[api], body).raise_for_status().json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    found = json.loads(run(server, tmp_path, body, "--json").out)
    assert found == ask(server, body).json()
    assert found["api"] == api
    assert (
        found["shared_tokens"]
        == (details["cached_tokens"] if details else usage["cache_read_input_tokens"])
        > 0
    )


def test_the_command_shows_both_sides_and_no_escape_sequence(server, tmp_path):
    shown = run(server, tmp_path, chat(DATED.replace("01. Keep", "02.\x1b[2J\x9b\u202e Keep"))).out
    assert "Today is 2030-05-0'\n  prefix:  '1. Keep every" in shown
    assert "request: '2.\\x1b[2J\\x9b\\u202e Keep" in shown
    assert "cause:   a date" in shown
    refused = run(server, tmp_path, chat(DATED) | {"\x1b[2J": 1})
    assert (refused.status, refused.err) == (2, "error: The field \\x1b[2J is not supported.\n")


def test_the_command_says_when_the_file_is_not_what_the_server_loaded(server, tmp_path):
    original = server.config_file.read_text()
    assert run(server, tmp_path, chat(DATED)).err == ""
    try:
        server.config_file.write_text(original.replace("walls", "roofs"))
        assert "have changed since the server read it" in run(server, tmp_path, chat(DATED)).err
        server.config_file.unlink()
        assert "give --config" in run(server, tmp_path, chat(DATED)).err
    finally:
        server.config_file.write_text(original)


def test_it_reads_nothing_private_and_keeps_nothing(server):
    server.add("asker")
    body = {"model": "declared", "input": text("q"), "max_output_tokens": 16}
    before = ask(server, body, "asker").json()
    assert server.metric("request_success_total", tenant="asker") == 0
    kept = server.post("/v1/responses", body, "asker").json()
    assert kept["usage"]["input_tokens_details"]["cached_tokens"] == 0
    assert ask(server, body, "asker").json() == before
    refused = ask(server, body | {"previous_response_id": kept["id"]}, "asker")
    assert (refused.status_code, "only its tenant may read" in refused.text) == (400, True)
    assert b"q-secret" not in stored_bytes(server.data_dir) + server.output.encode()
    server.admin.post("/admin/tenants/asker/erase")


@pytest.mark.parametrize(
    ("body", "tenant", "words"),
    [
        (chat(DATED), "nobody", "no such tenant"),
        (chat(DATED, "typo"), "acme", "no such model"),
        ({"messages": [HI]}, "acme", "Name a model"),
        ({"model": "m"}, "acme", "none of messages, input and prompt"),
        ({"model": "m", "prompt": ["a", "b"]}, "acme", "one prompt at a time"),
        (chat("a" * 2000), "acme", "maximum context length"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_cannot_be_explained_is_refused(server, body, tenant, words):
    assert words in ask(server, body, tenant).json()["error"]["message"]
