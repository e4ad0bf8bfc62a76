"""Prefixes come, change and go on a running server."""

from functools import partial

import pytest

from tests.support.commands import command
from tests.support.operated import at_once
from tests.support.provider import Failing
from tests.support.server import wait_for
from tests.system.prefixes.calls import IN_FILE, add, cached, listed, stored_bytes, text
from tests.system.providers.shapes import DECLARED


@pytest.fixture(params=["--data-dir", "--config"])
def where(request, server):
    return [request.param, server.data_dir if request.param == "--data-dir" else server.config_file]


def post(server, name, content, **fields):
    return server.admin.post("/admin/prefixes", json={"name": name, "model": "m", "text": content, **fields})


def test_a_prefix_is_added_edited_and_removed(server, where, tmp_path):
    old, new = text("a", 256), text("b", 256)  # the room holds only one of them
    private = {"model": "m", "prompt": text("p", 100)}
    server.ask("globex", **private)
    added = add(tmp_path, where, "support", old, "--audience", "acme")
    assert (added.status, added.err) == (0, "")
    assert "256 tokens, raw, for acme. Prefixes take 304 of the 320 tokens" in added.out
    assert [cached(server, old), cached(server, old, "globex")] == [256, 0]

    taken = add(tmp_path, where, "support", new)
    assert (taken.status, "already exists" in taken.err, cached(server, old)) == (2, True, 256)
    assert add(tmp_path, where, "support", new, "--replace").status == 0
    assert [cached(server, old), cached(server, new), cached(server, new, "globex")] == [0, 256, 0]
    assert b"a-secret" not in stored_bytes(server.data_dir)
    rows = listed(where)
    assert (rows["support"]["audience"], rows["support"]["shared"]) == (["acme"], 256)
    assert rows["shared_prefixes[0]"]["source"] == "config file"

    assert b"b-secret" in stored_bytes(server.data_dir)
    assert command("prefix", "remove", "support", *where).status == 0
    assert [cached(server, new), cached(server, IN_FILE)] == [0, 48]
    assert b"b-secret" not in stored_bytes(server.data_dir)
    assert IN_FILE.encode() not in stored_bytes(server.data_dir)
    assert "no such prefix" in command("prefix", "remove", "support", *where).err
    assert server.ask("globex", **private).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


@pytest.mark.parametrize(
    ("content", "flags", "model", "words"),
    [
        (text("a", 288), [], "m", "needs 288 tokens (in whole pages), and m has 272 free of its room of 320"),
        (text("a"), [], "declared", "pinned_tokens is not set"),
        (text("a", 512), [], "m", "has 512 tokens, which fill the window of 512"),
        (text("a"), [], "typo", "no such model"),
        (text("a"), ["--audience", "acme,typo"], "m", "no tenant named 'typo'"),
        (text("a"), ["--audience", ""], "m", "no tenant named ''"),
        (text("a"), ["--role", "wizard"], "m", "role: Input should be 'system'"),
        (" \n", [], "m", "is empty"),
        ("a" * 2**20, [], "m", "one may have 1048576 at most"),
        (text("a"), [], "hosted", "needs a role"),
        ("word " * 900, ["--role", "system"], "hosted", "needs 1133 tokens (by estimate"),
        ("word " * 2000, ["--role", "system"], "hosted", "fill the window of 2000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_shared_is_refused(server, where, tmp_path, content, flags, model, words):
    refused = add(tmp_path, where, "bad", content, *flags, model=model)
    assert (refused.status, server.store.prefixes()) == (2, [])
    assert words in refused.err


def test_nested_prefixes_count_once_and_a_short_one_is_named(server):
    assert post(server, "nested", IN_FILE.ljust(320, "n")).json()["room_used"] == 320
    assert cached(server, IN_FILE.ljust(320, "n")) == 320
    assert "shorter than a page" in post(server, "short", "Hi.").json()["warnings"][0]


def test_of_adds_that_fit_only_singly_one_is_taken(server):
    replies = at_once([partial(post, server, letter, text(letter, 160)) for letter in "abcd"])
    assert sorted(reply.status_code for reply in replies) == [201, 400, 400, 400]
    (prefix,) = server.store.prefixes()
    assert cached(server, text(prefix.name, 160)) == 160


def test_the_api_reads_no_file_and_names_a_conflict(server):
    body = {"name": "x", "model": "m", "file": str(server.config_file)}
    assert server.admin.post("/admin/prefixes", json=body).json()["error"]["param"] == "file"
    assert [post(server, "explain", text("a")).status_code for _ in range(2)] == [201, 409]
    assert post(server, "x", text("a"), colour="red").json()["error"]["param"] == "colour"
    assert post(server, "../x", text("a")).json()["error"]["param"] == "name"
    assert server.admin.delete("/admin/prefixes/explain").status_code == 200
    assert server.admin.delete("/admin/prefixes/explain").status_code == 404


def test_a_token_id_of_any_size_is_refused(server):
    refused = server.admin.post("/admin/prefixes", json={"name": "x", "model": "m", "tokens": [2**40] * 32})
    assert (refused.status_code, "has a token id outside" in refused.text) == (400, True)


def test_replacing_what_is_not_there_opens_nothing_to_all(server, tmp_path):
    where = ["--data-dir", server.data_dir]
    refused = add(tmp_path, where, "mistyped", text("a"), "--replace")
    assert (refused.status, "no audience to keep" in refused.err, server.store.prefixes()) == (2, True, [])
    assert add(tmp_path, where, "new", text("a"), "--replace", "--audience", "acme").status == 0


def test_a_viewer_never_sees_the_text(server):
    post(server, "kept", text("v"), role="system")
    post(server, "refused", text("v", 400))
    viewer = {"Authorization": f"Bearer {server.store.add_key(None, kind='viewer')}"}
    paths = ["/", "/metrics", "/admin/prefixes", "/admin/prefixes/kept", "/admin/log", "/admin/alerts"]
    seen = "".join(server.admin.get(path, headers=viewer).text for path in paths) + server.output
    assert "kept" in seen
    assert "v-secret" not in seen
    assert IN_FILE not in seen
    asked = {"tenant": "acme", "request": {"model": "m", "prompt": "v"}}
    assert server.admin.post("/admin/prefixes/explain", json=asked, headers=viewer).status_code == 403


def test_a_prefix_goes_with_its_last_audience(server):
    server.add("doomed")
    post(server, "alone", text("a"), audience=["doomed"])
    post(server, "both", text("b"), audience=["doomed", "acme"])
    receipt = server.admin.post("/admin/tenants/doomed/erase").json()
    assert receipt["confirmed"]
    assert "with no audience (alone), overwritten in the store's files" in str(receipt["erased"])
    assert "model m: zeroed its cached pages and the shared prefixes left with no audience (1)" in str(
        receipt
    )
    assert [(prefix.name, prefix.audience) for prefix in server.store.prefixes()] == [("both", ["acme"])]
    assert b"a-secret" not in stored_bytes(server.data_dir)
    assert server.metric("kv_cache_pinned_tokens", model_name="m") == 48 + 64
    assert "no tenant named 'doomed'" in post(server, "late", text("c"), audience=["doomed"]).text


def test_a_provider_is_sent_a_new_prefix_before_the_marker(server, provider, tmp_path):
    def sent():
        messages = [{"role": "system", "content": DECLARED}, {"role": "user", "content": "Hi"}]
        body = {"model": "hosted", "messages": messages, "cache_salt": str(len(server.store.audit_log()))}
        return server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert sent() == 0
    added = add(
        tmp_path, ["--data-dir", server.data_dir], "rules", DECLARED, "--role", "system", model="hosted"
    )
    assert "by estimate" in added.out
    assert sent() == 128
    server.admin.delete("/admin/prefixes/rules")
    assert sent() == 0


def test_a_prefix_that_the_provider_refuses_is_not_said_to_be_shared(server, provider):
    provider.answer(Failing(400, text("r")))
    added = post(server, "refused", text("r"), model="hosted", role="system").json()
    assert "tokens are shared" not in added["servers"][0]
    assert "the provider did not take it" in added["warnings"][0]
    assert "the provider did not take it" in listed(["--data-dir", server.data_dir])["refused"]["status"]
    assert "r-secret" not in server.output


def test_a_provider_that_is_down_is_not_tried_with_every_prefix(server, provider):
    provider.answer(*[Failing(401)] * 9)  # which, unlike a 503, is not tried again
    for name in "xyz":
        post(server, name, text(name), model="hosted", role="system")
    sent = len(provider.requests)
    provider.answer()
    assert sent == 3


def test_an_upstream_that_shares_nothing_says_so(server):
    added = post(server, "plain", "Good fences make good neighbours. " * 5, model="relay").json()
    assert (added["confirmed"], "shares none of it" in added["warnings"][0]) == (True, True)


def test_allowances_beyond_the_pool_are_warned_of(server):
    where = ["--data-dir", server.data_dir]
    server.add("greedy")
    assert command("tenant", "set", "greedy", "--cache-tokens", 1000, *where).err == ""
    warned = command("tenant", "set", "greedy", "--cache-tokens", 5000, *where).err
    wait_for(lambda: server.metric("kv_cache_allowance_tokens", model_name="m", tenant="acme") == 0)
    pool = int(server.metric("kv_cache_allowance_tokens", model_name="m"))
    assert f"m: the tenants' --cache-tokens add up to 5000, and its pool has at most {pool} tokens" in warned
    assert "Tenants on auto that get 0: 2" in warned
    assert "add up to 6000" in str(
        server.admin.patch("/admin/tenants/greedy", json={"cache_tokens": 6000}).json()
    )
    wait_for(lambda: "add up to 6000" in str(server.logged("alert")))
    assert "Tenants on auto that get 0: 3" in command("tenant", "add", "newcomer", *where).err
    for name in ("greedy", "newcomer"):
        server.admin.post(f"/admin/tenants/{name}/erase")
